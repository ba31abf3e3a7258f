"""The plugin's flags."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from hookhost_ple_offload.faults import Fault
from hookspecs import Options, option

Storage = Literal["ram", "disk"]
DEFAULT_CACHE_MB = 1024


class PleOptions(Options, frozen=True):
    ple_storage: Annotated[
        Storage | None,
        option("Hold the table in memory, or read it from the checkpoint. Default: ram."),
    ] = None
    ple_cache_mb: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        option(f"On disk, MiB of rows to keep in memory. Default: {DEFAULT_CACHE_MB}."),
    ] = None
    ple_socket: Annotated[
        Path | None, option("Use the hookhost-ple-table process that listens here.")
    ] = None
    ple_startup_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=7200)], option("Seconds for each phase of a table's start.")
    ] = 600.0
    ple_step_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=600)], option("Seconds for a step's rows to come.")
    ] = 30.0
    ple_fault: Annotated[str | None, option("For tests: PHASE:KIND[:ORDINAL[:RANK]].")] = None

    def __post_init__(self) -> None:
        Fault.parse(self.ple_fault)
        if self.ple_socket and (self.ple_storage or self.ple_cache_mb is not None):
            raise ValueError(
                "with --ple-socket, give --ple-storage and --ple-cache-mb to hookhost-ple-table"
            )

    @property
    def cache_bytes(self) -> int:
        return (DEFAULT_CACHE_MB if self.ple_cache_mb is None else self.ple_cache_mb) << 20
