"""A file's tokens, and which of them are special or end a reply."""

from typing import Any

from gguf import TokenType

from hookhost_gguf.header import Header
from hookhost_gguf.metadata import Metadata

STOP_KEYS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
STOP_TEXTS = """
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_turn> <end_of_utterance> <turn|>
    <|tool_response> <|end|> <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|>
    <|ifm|im_end|> <|return|> <|call|> <|calls|> <|flush|> <\uff5cend\u2581of\u2581sentence\uff5c>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO>
    <reponame> <|file_sep|>
"""
"""llama.cpp stops at these, and makes them special, whatever the file says."""
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self.meta = meta = Metadata(header, "tokenizer.ggml")
        self.model = meta.get("model", str, "none")
        self.tokens = meta.get("tokens", list[str], [])
        self.types = meta.get("token_type", list[int], [TokenType.NORMAL.value] * len(self.tokens))
        if len(self.types) < len(self.tokens):
            raise meta.error("tokenizer.ggml.token_type is shorter than its list of tokens")
        self.ids = {token: id for id, token in enumerate(self.tokens)}

        texts = self.ids.keys() & STOP_TEXTS.split()
        if "<|tool_response>" in texts:  # In Gemma 4 it is a tag of HTML.
            texts.discard("</s>")
        if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
            texts.discard("<|end|>")  # It ends a message, and the turn goes on.
        for text in texts:
            self.types[self.ids[text]] = TokenType.CONTROL
        named = (self.id_of(key) for key in STOP_KEYS)
        stops = [id for id in named if id is not None] + sorted(self.ids[text] for text in texts)
        self.stop_ids = list(dict.fromkeys(stops))

    def id_of(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        id = self.meta.get(f"{role}_token_id", int, usual.get(role, -1))
        return id if 0 <= id < len(self.tokens) else None

    def text_of(self, role: str) -> str | None:
        return None if (id := self.id_of(role)) is None else self.tokens[id]

    def generation_config(self) -> dict[str, Any]:
        given = Metadata(self.meta.header, "general.sampling").unread
        # The host warns of the settings that it does not apply.
        config = {SAMPLING.get(key, key): value for key, value in given.items()}
        if suppressed := self.meta.get("suppress_tokens", list[int], []):
            config["bad_words_ids"] = [[id] for id in suppressed if 0 <= id < len(self.tokens)]
        return config | {"eos_token_id": self.stop_ids}
