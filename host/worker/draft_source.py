"""Finds a draft model and the plugins that it needs, and checks its vocabulary."""

from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Literal, NamedTuple

from hookspecs import Config, ConfigError
from hookspecs.metrics import Registry
from hookspecs.model_files import read_json
from host.common.model_files import has_tokenizer
from host.common.model_source import find_model, find_tokenizer
from host.plugins.claims import claims_of, claims_of_name, with_claimants
from host.plugins.manager import Plugins, Rank, Services
from host.plugins.settings import Settings
from host.plugins.sources import ask_for_source

MODEL_HOOKS = {"host_model_source", "host_checkpoint", "host_model_family"}
INHERITED = "auto_plugins", "device", "dtype", "enforce_eager", "gpu_memory_utilization", "ops"
MOST_SEQS, MOST_BATCHED_TOKENS, MOST_KV_TOKENS = 32, 512, 32768
MOST_PADDING = 512
"""A family's models pad one vocabulary to different sizes."""


class Served(NamedTuple):
    """The model that a draft model is for."""

    folder: Path
    vocab_size: int
    threads: int


def find_draft(
    services: Services, asker: str, name: str, quantization: Literal["int8"] | None, served: Served
) -> tuple[Services, Path]:
    """What a worker needs to load it on one rank."""
    given = services.config
    seqs = min(given.max_num_seqs, MOST_SEQS)
    config = Config(
        model=name,
        quantization=quantization,
        load_format=given.load_format,
        threads=served.threads,
        max_num_seqs=seqs,
        max_num_batched_tokens=min(given.max_num_batched_tokens, MOST_BATCHED_TOKENS),
        kv_cache_tokens=min(given.kv_cache_tokens or MOST_KV_TOKENS, MOST_KV_TOKENS),
        recurrent_states=2 * seqs,
        **{option: getattr(given, option) for option in INHERITED},
    )
    theirs = services.plugins
    named = {
        one: theirs.settings.plugins[one]
        for one, rank in theirs.ranks.items()
        if rank is Rank.NAMED and one != asker and MODEL_HOOKS & {*theirs.classes[one].hooks}
    }
    plugins = Plugins(with_claimants(Settings(config, named), claims_of_name(name)))
    runtime_dir = Path(mkdtemp(prefix="draft-", dir=services.runtime_dir))
    source = ask_for_source(plugins, config, runtime_dir)
    real = config.load_format != "dummy"
    folder = find_model(str(source or name), weights=real and not source, tokenizer=real)
    apart = given.tokenizer if given.tokenizer != given.model else None  # Else --revision holds.
    _require_same_tokens(folder, find_tokenizer(apart) if apart else served.folder)
    plugins.extend(with_claimants(plugins.settings, claims_of(read_json(folder / "config.json"))))
    own = replace(services, config=config, plugins=plugins, runtime_dir=runtime_dir)
    return replace(own, metrics=Registry(config.metrics_prefix)), folder


def _require_same_tokens(draft: Path, served: Path) -> None:
    """Added tokens may differ, as between a base model and its chat model."""
    if not (has_tokenizer(draft) and has_tokenizer(served)):
        return
    own, theirs = _pieces(draft), _pieces(served)
    if odd := [id for id in own.keys() & theirs.keys() if own[id] != theirs[id]]:
        id = min(odd)
        raise _other_vocabulary(f"token {id} is {own[id]!a}, not {theirs[id]!a}")


def require_same_size(draft: int, served: int) -> None:
    if abs(draft - served) > MOST_PADDING:
        raise _other_vocabulary(f"it has {draft} tokens, not {served}")


def _other_vocabulary(how: str) -> ConfigError:
    return ConfigError(
        f"its vocabulary is not the served model's ({how}); choose one of its family"
    )


def _pieces(folder: Path) -> dict[int, str]:
    from host.common.tokenizer_files import load_tokenizer  # Only drafting needs transformers.

    backend = load_tokenizer(folder).backend_tokenizer
    added = backend.get_added_tokens_decoder()
    return {id: piece for piece, id in backend.get_vocab().items() if id not in added}
