"""Describes a file's tokenizer to the `tokenizers` library, so that it gives llama.cpp's ids."""

import re
from typing import Any

from gguf import TokenType

from hookhost_gguf.metadata import Metadata
from hookhost_gguf.pretokenizers import PRETOKENIZERS
from hookhost_gguf.vocabulary import Vocabulary

Json = dict[str, Any]

SPACE = "\u2581"
ADVICE = "name the original model with --tokenizer"
_WHOLE = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
_PADDING = re.compile(r"\[PAD\d+\]")
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def require_known(vocabulary: Vocabulary) -> None:
    meta, model = vocabulary.meta, vocabulary.model
    if model in ("none", "no_vocab") or not vocabulary.tokens:
        raise meta.error(f"it has no tokenizer; {ADVICE}")
    if model not in ("gpt2", "llama", "gemma4"):
        raise meta.error(f"the tokenizer {model!r} is unknown; {ADVICE}")
    if model == "gpt2" and (pre := meta.get("pre", str, "default")) not in PRETOKENIZERS:
        if pre == "default":
            raise meta.error(f"it does not name its pre-tokenizer; {ADVICE}")
        raise meta.error(f"the pre-tokenizer {pre!r} is unknown; {ADVICE}")


def tokenizer_json(vocabulary: Vocabulary) -> Json:
    require_known(vocabulary)
    ids, types = vocabulary.ids, vocabulary.types
    parts = _byte_level(vocabulary) if vocabulary.model == "gpt2" else _sentencepiece(vocabulary)
    # Rows that only pad the embedding have no text, so the host never samples them.
    vocab = {
        token: id
        for token, id in ids.items()
        if token and not (types[id] == TokenType.UNUSED and _PADDING.fullmatch(token))
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": id, "content": token, "special": types[id] != TokenType.USER_DEFINED, **flags}
        for token, id in vocab.items()
        if types[id] in _WHOLE
    ]
    name = str(vocabulary.meta.header.metadata.get("general.name"))
    if re.search("phi-?3", name, re.IGNORECASE):  # No key says that its tokens swallow spaces.
        for token in added:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    model = {"type": "BPE", "vocab": vocab, **parts["model"]}
    return {"version": "1.0", "added_tokens": added, **parts, "model": model}


def tokenizer_config(vocabulary: Vocabulary) -> Json:
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config |= {f"{key}_token": t for key, role in roles.items() if (t := vocabulary.text_of(role))}
    meta = Metadata(vocabulary.meta.header, "tokenizer")
    keys = [key for key in meta.unread if key.partition(".")[0] == "chat_template"]
    templates = [
        {"name": key.partition(".")[2] or "default", "template": meta.need(key, str)}
        for key in keys
    ]
    if templates:
        alone = keys == ["chat_template"]
        config["chat_template"] = templates[0]["template"] if alone else templates
    return config


def _byte_level(vocabulary: Vocabulary) -> Json:
    meta = vocabulary.meta
    pre = PRETOKENIZERS[meta.need("pre", str)]
    steps = [*map(_split, pre.regexes), _BYTE_LEVEL]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": _listed_merges(vocabulary), "ignore_merges": pre.whole_words},
        "post_processor": _bos(vocabulary, meta.get("add_bos_token", bool, pre.adds_bos)),
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(vocabulary: Vocabulary) -> Json:
    meta, gemma = vocabulary.meta, vocabulary.model == "gemma4"
    normalizers = [_replace(" ", SPACE)]
    decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if not gemma and meta.get("add_space_prefix", bool, True):
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    merges = _listed_merges(vocabulary) if gemma else _scored_merges(vocabulary)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": _split(r"\n+") if gemma else None,
        "model": {"merges": merges, "byte_fallback": True},
        # Early Gemma 4 files deny that the model needs it.
        "post_processor": _bos(vocabulary, gemma or meta.get("add_bos_token", bool, True)),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids = vocabulary.ids
    pairs = (merge.partition(" ") for merge in vocabulary.meta.need("merges", list[str]))
    return [(a, b) for a, _, b in pairs if a and b and a in ids and b in ids and a + b in ids]


def _scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the best score."""
    ids, scores = vocabulary.ids, vocabulary.meta.need("scores", list[float])
    if len(scores) < len(vocabulary.tokens):
        raise vocabulary.meta.error("tokenizer.ggml.scores is shorter than its list of tokens")
    # Of equals it takes the leftmost. In a run of spaces, that is the longest left side.
    ranked = sorted(
        (-scores[id], -cut, token[:cut], token[cut:])
        for token, id in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    return [(left, right) for _, _, left, right in ranked]


def _split(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _bos(vocabulary: Vocabulary, wanted: bool) -> Json | None:
    if not wanted:
        return None
    if not (text := vocabulary.text_of("bos")):
        raise vocabulary.meta.error(f"its tokenizer adds a BOS token, but names none; {ADVICE}")
    bos = {"SpecialToken": {"id": text, "type_id": 0}}
    first, second = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {text: {"id": text, "ids": [vocabulary.ids[text]], "tokens": [text]}},
    }
