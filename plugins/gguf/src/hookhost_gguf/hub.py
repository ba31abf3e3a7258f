"""Gets a model's files from the Hugging Face hub, or from its cache."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from hookhost_gguf.header import Header, parse_header
from hookhost_gguf.names import (
    choose,
    is_first_choice,
    is_safetensors_model,
    match,
    models_among,
    parts_of,
)
from hookspecs import ConfigError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
Check = Callable[[list[Header]], object]


class _NoRanges(Exception):
    """The server did not give the bytes that were asked for."""


def fetch(
    repo: str, tag: str | None, check: Check, revision: str | None = None
) -> list[Path] | None:
    """None if it is another kind of model. `check` may refuse the headers before the download."""
    cache = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    nearest = None
    for snapshot in _snapshots(cache, revision):
        files = {str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()}
        if not tag and is_safetensors_model(files):
            return None
        if (model := match(models_among(files), tag)) and files.issuperset(parts_of(model)):
            paths = [snapshot / part for part in parts_of(model)]
            if is_first_choice(model, tag):
                return paths
            nearest = nearest or paths
    try:
        return _download(repo, tag, check, revision)
    except ConfigError:
        raise
    except Exception as error:  # The hub's client raises its own errors and its transport's.
        if nearest:
            return nearest
        problem = f"{repo} is not a file or a folder, and the hub did not give it"
        raise ConfigError(f"{problem}: {_reason(error)}") from None


def _snapshots(cache: Path, revision: str | None) -> list[Path]:
    """The newest first. Only the hub knows for sure which commit a branch or a tag stands for."""
    found = [one for one in cache.glob("snapshots/*") if revision in (None, one.name)]
    return sorted(found, key=lambda one: -one.stat().st_mtime)


def _download(repo: str, tag: str | None, check: Check, revision: str | None) -> list[Path] | None:
    info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    if not tag and is_safetensors_model(sizes):
        return None
    parts = choose(repo, sizes, tag)

    def header(part: str) -> Header:
        if not sizes[part]:
            raise _NoRanges
        url = hf_hub_url(repo, part, revision=info.sha)
        return parse_header(f"{repo}/{part}", sizes[part], partial(_read_range, url))

    with suppress(_NoRanges):
        check([header(part) for part in parts])
    size = sum(sizes[part] for part in parts) / 2**30
    logger.info("Downloading %s from %s (%.2f GiB)", parts[0], repo, size)
    return [Path(hf_hub_download(repo, part, revision=info.sha)) for part in parts]


def _read_range(url: str, offset: int, count: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
    with get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
    ) as response:
        if response.status_code != 206:
            raise _NoRanges
        return bytes(response.read())


def _reason(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return "a Hugging Face id looks like owner/name"
    if isinstance(error, errors.GatedRepoError):
        return (
            "it is gated; accept its licence on its page, and set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no branch, tag or commit that --revision names"
    if status in (401, 403, 404):
        return "it has no model of that name; for a private one, run `hf auth login`"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the cache lacks that file"
    if isinstance(error, OSError) and error.strerror:
        return f"downloading it failed: {error.strerror}"
    return f"it answered with status {status}" if status else "it cannot be reached"
