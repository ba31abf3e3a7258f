"""Finds an adapter's folder, on disk or on the Hugging Face hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hookspecs import ConfigError, RequestError
from hookspecs.validation import describe

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Makes a refusal say which adapter it is about."""
    try:
        yield
    except (ConfigError, RequestError, OSError) as error:
        raise RequestError(f"the adapter {name!r}: {error}", "lora_path") from None


def find_adapter(path: str) -> Path:
    """One that is in the hub's cache needs no network."""
    local = Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's raises for an unknown user.)
    if path and local.is_dir():
        return _complete(local)
    if local.is_file():
        raise RequestError(f"{path} is a file; give the adapter's folder")
    if path.startswith(("/", ".", "~")) or path.count("/") != 1:
        raise RequestError(f"the folder {path!r} does not exist")
    with suppress(RequestError):
        return _complete(_download(path, [CONFIG], offline=True))
    for file in WEIGHTS:
        if ((folder := _download(path, [CONFIG, file])) / file).is_file():
            break
    return _complete(folder)


def weights_file(folder: Path) -> Path:
    for file in WEIGHTS:
        if (folder / file).is_file():
            return folder / file
    raise RequestError(f"{folder} has no {WEIGHTS[0]}")


def _complete(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        inner = sorted(file.parent for file in folder.glob(f"*/{CONFIG}"))
        hint = f"; did you mean {inner[-1]}?" if inner else ""
        raise RequestError(f"{folder} has no {CONFIG}, so it is not a PEFT adapter{hint}")
    weights_file(folder)
    return folder


def _download(repo: str, files: list[str], offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=files, local_files_only=offline))
    except Exception as error:  # The hub's client raises its own errors and its transport's.
        problem = f"{repo} is not a folder, and the hub did not give it"
        raise RequestError(f"{problem}: {describe(error):.300}") from None
