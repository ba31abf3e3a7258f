"""What passes between the API process and the engine's, and the files that they share."""

from typing import Any

from msgspec import Struct

from hookspecs import Config, GenerateOutput, GenerateRequest
from host.settings import Settings

# Names in the runtime folder.
ENGINE_SOCKET = "engine"
METRICS_SOCKET = "metrics"
FAILURE_FILE = "failure"

TEARDOWN_SECONDS = 4.0
"""How long a stopping engine has for its plugins' clean-up."""


class Launch(Struct, frozen=True):
    """One line, in hex, on the engine's standard input, which then stays open while we live."""

    settings: Settings
    model_dir: str
    runtime_dir: str


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Add(Message, frozen=True):
    ticket: int
    request: GenerateRequest


class Abort(Message, frozen=True):
    ticket: int


class Call(Message, frozen=True):
    """Run an exposed function between two steps."""

    ticket: int
    name: str
    arguments: dict[str, Any]


class Ready(Message, frozen=True):
    config: Config
    """With the defaults that depend on the model and the machine filled in."""
    vocab_size: int
    backend: str
    summary: str
    """For the start-up line."""


class Outputs(Message, frozen=True):
    """All that one step produced, by ticket."""

    outputs: dict[int, GenerateOutput]


class Reply(Message, frozen=True):
    ticket: int
    value: Any


class Refusal(Message, frozen=True):
    ticket: int
    message: str
    field: str | None
    status: int


ToEngine = Add | Abort | Call
FromEngine = Ready | Outputs | Reply | Refusal
