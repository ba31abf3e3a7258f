"""What callers send."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from hookspecs import RequestError

T = TypeVar("T")


class Body(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Rpc(Body, frozen=True):
    method: str
    args: list[Any] | None = None
    kwargs: dict[str, Any] | None = None
    timeout: Annotated[float, Meta(gt=0, le=1e9)] | None = None


class InitInfo(Body, frozen=True):
    master_address: Annotated[str, Meta(min_length=1)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]
    world_size: Annotated[int, Meta(ge=2, le=65536)]
    packed: bool = False
    backend: Literal["gloo", "nccl"] = "gloo"


class Init(Body, frozen=True):
    init_info: InitInfo


class UpdateInfo(Body, frozen=True):
    """Tensors that the trainer is about to broadcast, or else a folder."""

    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[int]] = []
    path: Annotated[str, Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes differ in length")
        if bool(self.names) == bool(self.path):
            raise ValueError("give either names, dtype_names and shapes, or a path")


class Update(Body, frozen=True):
    update_info: UpdateInfo


class Finish(Body, frozen=True):
    weight_version: str | int | None = None


class FromDisk(Body, frozen=True):
    model_path: Annotated[str, Meta(min_length=1)]
    weight_version: str | int | None = None


def checked(data: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
