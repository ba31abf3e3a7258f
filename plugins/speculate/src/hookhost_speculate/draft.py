"""One request's guesses in one step."""

from dataclasses import dataclass, field


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    """For each token, the chance that all up to it are right."""

    def after(self, odds: float) -> list[float]:
        """The chances with one more token, which is right with these odds."""
        return [*self.chances, odds * (self.chances[-1] if self.chances else 1)]

    def add(self, token: int, odds: float) -> None:
        self.chances = self.after(odds)
        self.tokens.append(token)
