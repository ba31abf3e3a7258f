"""What the names of GGUF files say: their quantization, and their place in a split."""

import re
from collections.abc import Collection, Iterable

from hookspecs import ConfigError

DEFAULT_TAGS = "Q4_K_M", "Q8_0"
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix[a-z_]*\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)-")
_TAG = re.compile(r"(?<![^-._/])(UD-)?([IT]?Q\d\w*|B?F(P?16|P?32)|(MX|NV)FP4\w*)(?=[-.])", re.I)


def parts_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    stem, _, count, suffix = split.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, int(count) + 1)] or [name]


def is_safetensors_model(files: Collection[str]) -> bool:
    return "config.json" in files and any(file.endswith(".safetensors") for file in files)


def models_among(files: Iterable[str]) -> list[str]:
    """The first part of each, leaving out projectors, importance matrices and draft heads."""
    ours = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({parts_of(file)[0] for file in ours if not _COMPANION.search(file.lower())})


def match(models: list[str], tag: str | None) -> str | None:
    """The shortest name wins, so that Q4_K_M is not UD-Q4_K_M where there are both."""
    for wanted in [tag] if tag else DEFAULT_TAGS:
        pattern = re.compile(rf"(?<![^-._/]){re.escape(wanted)}([-.]|$)", re.IGNORECASE)
        if found := [model for model in models if pattern.search(model)]:
            return min(found, key=lambda model: ("UD-" in model, len(model)))
    return models[0] if models and not tag else None


def is_first_choice(model: str, tag: str | None) -> bool:
    """Whether no other file of its repository could suit the tag better."""
    return bool(match([model], tag or DEFAULT_TAGS[0])) and (
        "UD-" not in model or "UD-" in (tag or "").upper()
    )


def choose(place: str, files: Collection[str], tag: str | None) -> list[str]:
    """The parts of the model with this tag, among the files of a folder or a repository."""
    if not (models := models_among(files)):
        raise ConfigError(f"{place} has no GGUF file of a model")
    if not (model := match(models, tag)):
        tags = ", ".join(sorted({_tag_of(model) for model in models}))
        raise ConfigError(f"{place} has no file with the tag {tag}; its tags are {tags}")
    if missing := [part for part in parts_of(model) if part not in files]:
        raise ConfigError(f"{place} lacks {missing[0]}, which is a part of a split model")
    return parts_of(model)


def _tag_of(model: str) -> str:
    tags = [found[0] for found in _TAG.finditer(model)]
    return tags[-1] if tags else model
