"""The regexes that each value of `tokenizer.ggml.pre` stands for. They split a text in turn."""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    regexes: list[str]
    whole_words: bool = False
    """Whether a word that is a token is taken without merging."""
    adds_bos: bool = False
    """Unless the file says."""


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"


def _gpt4(digits: str, letters: str = r"\p{L}", symbols: str = _SYMBOLS) -> list[str]:
    return [f"{_CONTRACTION}|{_LEAD}{letters}+|{digits}|{symbols}|{_SPACES}"]


def _by_case(digits: str, ending: str = "") -> list[str]:
    # As in llama.cpp, only ASCII letters have a case.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return [rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4 granite-docling": (
        Pretokenizer([_GPT2])
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        Pretokenizer([_DIGIT, _GPT2])
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": (
        Pretokenizer(_gpt4(_THREE_DIGITS), whole_words=True, adds_bos=True)
    ),
    "dbrx smaug-bpe chatglm-bpe": Pretokenizer(_gpt4(_THREE_DIGITS)),
    "glm4 glm5": Pretokenizer(_gpt4(_THREE_DIGITS), whole_words=True),
    "minicpm5": Pretokenizer([_THREE_DIGITS, *_gpt4(r"\p{N}+")], whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": (
        Pretokenizer(_gpt4(_DIGIT))
    ),
    "qwen35": Pretokenizer(_gpt4(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "seed-coder": Pretokenizer(_gpt4(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}]+")),
    "tekken pixtral": Pretokenizer(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Pretokenizer(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "bloom poro-chat gpt3-finnish": Pretokenizer([_BLOOM]),
    "viking": Pretokenizer([_BLOOM, _DIGIT]),
    "falcon": Pretokenizer([r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"]),
    "deepseek-coder": Pretokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT]),
    "deepseek-llm": Pretokenizer(
        [
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10d0-\u10ff\x{1d400}-\x{1dfff}]]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            r"\p{N}+",
        ]
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer(
        [
            _THREE_DIGITS,
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ]
    ),
}
PRETOKENIZERS = {name: one for names, one in _BY_NAMES.items() for name in names.split()}
