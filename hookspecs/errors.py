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


class EngineError(RuntimeError):
    """The engine has stopped."""
