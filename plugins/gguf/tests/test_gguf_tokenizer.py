import pytest

from hookhost_gguf.pretokenizers import PRETOKENIZERS
from hookspecs.model_files import read_json
from host.frontend.tokenizer import Tokenizer

TEXT = "He's  12345 camelCase();\n\n 你好 🚀"


@pytest.fixture
def load(draft, source, tmp_path):
    def get(metadata=None, **keys):
        model = draft()
        model.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        model.metadata |= metadata or {}
        return source(model.write(tmp_path / "m.gguf"))

    return get


def pieces(tokenizer, text):
    return tokenizer.pretrained.convert_ids_to_tokens(tokenizer.encode(text))


def sentencepiece(*words):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    types = [2, 3, 3] + [6] * 256 + [1] * len(words)
    return {"tokens": tokens, "token_type": types, "scores": [-1.0 * i for i in range(len(tokens))]}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "He|'s| | 12345| camelCase|();|\n\n| 你好| 🚀"),
        ("smollm", "He|'s|  |1|2|3|4|5| camelCase|();|\n\n| 你好| 🚀"),
        ("llama-bpe", "He|'s| | |123|45| camelCase|();\n\n| 你好| 🚀"),
        ("qwen2", "He|'s| | |1|2|3|4|5| camelCase|();\n\n| 你好| 🚀"),
        ("tekken", "He|'s| | |1|2|3|4|5| camel|Case|();\n\n| 你好| 🚀"),
        ("gpt-4o", "He's| | |123|45| camel|Case|();\n\n| 你好| 🚀"),
    ],
)
def test_a_pretokenizer_splits_words(pre, words, load):
    tokenizer = Tokenizer(load(pre=pre, bos_token_id=1))
    split = tokenizer.pretrained.backend_tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert "|".join(TEXT[start:end] for _, (start, end) in split) == words
    bos = "<|im_start|>" * PRETOKENIZERS[pre].adds_bos
    assert tokenizer.decode(tokenizer.encode(TEXT)) == bos + TEXT


def test_every_regex_compiles():
    from tokenizers import Regex

    assert [Regex(regex) for one in PRETOKENIZERS.values() for regex in one.regexes]


def test_merges_and_kinds_of_token(load):
    tokens = ["<|endoftext|>", "<think>", "<|im_end|>", "a", "b", "c", "bc", "ab", "abc", "[PAD9]"]
    keys = {"tokens": tokens, "token_type": [1, 4, 3, *[1] * 6, 5], "merges": ["b c", "a b"]}
    tokenizer = Tokenizer(load(**keys))
    assert pieces(tokenizer, "abc<think><|endoftext|>") == ["a", "bc", "<think>", "<|endoftext|>"]
    assert tokenizer.special_ids == tokenizer.eos_ids == {0, 2}
    assert tokenizer.unknown_ids(10) == {9}
    assert pieces(Tokenizer(load(**keys, pre="llama-bpe", add_bos_token=False)), "abc") == ["abc"]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(load):
    tokenizer = Tokenizer(load(model="llama", **sentencepiece(*"▁abc", "bc", "ab", "▁a")))
    expected = ["<s>", "▁a", "bc", "</s>", "▁", "▁a", "<0xC3>", "<0xA9>"]
    assert pieces(tokenizer, "abc</s> aé") == expected
    assert tokenizer.decode(tokenizer.encode("abc é", add_special_tokens=False)) == "abc é"


def test_gemma4_adds_bos_and_no_space(load):
    keys = sentencepiece(*"▁a\n", "▁a", "\n\n", "<turn|>", "<|tool_response>", "<eos>")
    keys |= {"merges": ["▁ a", "\n \n"], "bos_token_id": 1, "eos_token_id": 266}
    tokenizer = Tokenizer(load(model="gemma4", add_bos_token=False, **keys))
    assert pieces(tokenizer, "a a\n\n<turn|>") == ["<s>", "a", "▁a", "\n\n", "<turn|>"]
    assert tokenizer.eos_ids == {264, 265, 266}


def test_templates_stop_tokens_and_sampling_defaults(load):
    more = {"tokenizer.chat_template.tool_use": "tools", "general.sampling.temp": 0.6}
    folder = load(more, eot_token_id=7, eom_token_id=8, suppress_tokens=[9])
    assert Tokenizer(folder).pretrained.chat_template.keys() == {"default", "tool_use"}
    assert read_json(folder / "generation_config.json") == {
        "temperature": 0.6,
        "bad_words_ids": [[9]],
        "eos_token_id": [2, 7, 8, 0],
    }
