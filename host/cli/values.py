"""Values of flags that several commands share."""

import argparse
import os
from collections.abc import Collection

from hookspecs.command import unknown_choice
from host.common.options import split_list

KEY_VARIABLES = "HOOKHOST_API_KEY", "VLLM_API_KEY"
KEY_HELP = f"Default: {' or '.join(KEY_VARIABLES)}."


def key_from_environment() -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in KEY_VARIABLES)), None)


def choose_workloads(text: str, known: Collection[str]) -> list[str]:
    """Those that `text` lists, in any case, each once."""
    names = {name.lower(): name for name in known}
    words = split_list(text) or [text]
    for word in words:
        if word.lower() not in names:
            raise unknown_choice("workload", word, known)
    return list(dict.fromkeys(names[word.lower()] for word in words))


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
