"""What passes between the API process and the engine's, and the files that they share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from hookspecs import Config, GenerateOutput, GenerateRequest, PauseMode, RequestError
from hookspecs.generate import TokenId
from host.engine.structured.vocabulary import Vocabulary
from host.plugins.settings import Settings
from host.worker.orders import Invoke

# Names in the runtime folder.
ENGINE_SOCKET = "engine"
METRICS_SOCKET = "metrics"
RANKS_SOCKET = "ranks"
FAILURE_FILE = "failure"

TEARDOWN_SECONDS = 20.0
"""How long a stopping rank has for all of its plugins' clean-up."""

# After its `Launch`, a rank's standard input carries single bytes: orders, and their answer.
DRAINING, STOP, HURRY, CLEANING_UP = b"d", b"s", b"h", b"c"

MALFORMED = ValueError, RecursionError
"""What the decoding of a frame can raise."""


class Launch(Struct, frozen=True):
    """One line of hex on a rank's standard input, which stays open while its parent lives."""

    settings: Settings
    model_dir: str
    runtime_dir: str
    rank: int


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Add(Message, frozen=True):
    ticket: int
    request: GenerateRequest
    """A constraint is a Lark `grammar`, and a `Reply` says that it has compiled."""


class Park(Message, frozen=True):
    ticket: int


class Unpark(Message, frozen=True):
    ticket: int


class Abort(Message, frozen=True):
    """End a request, or drop a call that still waits for a drain."""

    ticket: int


class UseVocabulary(Message, frozen=True):
    ticket: int
    vocabulary: Vocabulary
    unknown_ids: list[TokenId]
    """The model's tokens that the tokenizer lacks."""


class Call(Message, frozen=True):
    """Run an exposed function between two steps."""

    ticket: int
    name: str
    arguments: dict[str, Any]


class CallWorkers(Message, frozen=True):
    ticket: int
    order: Invoke
    drain: bool


class Pause(Message, frozen=True):
    ticket: int
    mode: PauseMode


class Ready(Message, frozen=True):
    config: Config
    """With the defaults that depend on the model and the machine filled in."""
    vocab_size: int
    backend: str
    summary: str
    """For the start-up line."""
    poolers: frozenset[str] = frozenset()
    """The plugins that have one."""
    generates: bool = True
    takes_media: bool = False


class Variants(Message, frozen=True):
    """The names of all of the model's variants. It precedes `Ready`, and follows each change."""

    names: list[str]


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
    status: Annotated[int, Meta(ge=400, le=599)]

    @classmethod
    def of(cls, ticket: int, error: RequestError) -> "Refusal":
        return cls(ticket, str(error), error.field, error.status)


ToEngine = Add | UseVocabulary | Park | Unpark | Abort | Call | CallWorkers | Pause
FromEngine = Ready | Variants | Outputs | Reply | Refusal
