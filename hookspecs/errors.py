"""Errors whose message is written for the user, and shown without a traceback."""


class ConfigError(Exception):
    """A setting, model or plugin cannot be used. The server prints the message and exits."""


class RequestError(ValueError):
    """One request is refused. Its client gets `status`, the message and the field's name."""

    code: str | None = None
    """OpenAI's name for the error, if it has one. It replaces the status in the body's `code`."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        if not (isinstance(field, str | None) and isinstance(status, int) and 400 <= status < 600):
            raise TypeError(
                f"expected a field's name and an error status, not {field!r}, {status!r}"
            )
        super().__init__(message)
        self.field = field
        self.status = status


class ContextLengthError(RequestError):
    """The prompt, or the prompt with `max_tokens`, does not fit the context. Since API 1.1."""

    code = "context_length_exceeded"

    def __init__(self, problem: str, field: str, needed: int, limit: int) -> None:
        """Clients know it by its first words or its code, and then shorten their history."""
        super().__init__(
            f"this model's maximum context length is {limit} tokens, but {problem}", field
        )
        self.needed = needed
        """The request needs a context of at least so many tokens."""
        self.limit = limit


class EngineError(RuntimeError):
    """The engine has stopped."""
