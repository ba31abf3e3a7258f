import asyncio
import json
import os
import string
from contextlib import ExitStack
from functools import cache

import pytest
import torch
import transformers
from msgspec.structs import asdict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from hookhost_pooling.methods import Methods
from hookspecs.testing import FakeApi, tiny
from host.frontend import tokenizer as frontend
from host.frontend.template import Template
from support import Engine

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
LETTERS = string.ascii_letters + string.digits + ".,:?"
SHAPE = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 202,
    "layer_norm_eps": 1e-3,
    "pad_token_id": 1,
}


def letter_tokenizer(typed):
    pieces = [*SPECIAL.values(), *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    backend = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, model_max_length=200, **SPECIAL
    )


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """`encoder(family, head, **config)` is a folder with random weights."""

    @cache
    def build(family="bert", head="", **config):
        folder = tmp_path_factory.mktemp(family)
        settings = transformers.AutoConfig.for_model(family, **SHAPE | config)
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModel{head}").from_config(settings)
        tiny._randomise(model, family)
        model.save_pretrained(folder)
        letter_tokenizer(typed=family == "bert").save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def edit():
    def edit(path, **changes):
        """As a Windows editor would save it."""
        values = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        path.write_text(json.dumps(values | changes, indent=1), "utf-8", newline="\r\n")

    return edit


class Local(FakeApi):
    """The plugin's methods on the real engine and tokenizer, in this process."""

    def __init__(self, engine, folder):
        super().__init__(**asdict(engine.worker.config))
        self.model_dir, self.tokenizer, self.real = folder, frontend.Tokenizer(folder), engine
        self.chat_template = Template(self.tokenizer)
        self._methods = Methods(self)
        self._waiting = []

    async def generate(self, request):
        """Requests that arrive together are run together."""
        self._waiting.append((request, future := asyncio.Future()))
        await asyncio.sleep(0)
        waiting, self._waiting = self._waiting, []
        results = self.real.run(*(one for one, _ in waiting))
        for (_, theirs), [output] in zip(waiting, results, strict=True):
            theirs.set_result(output)
        if isinstance(output := await future, Exception):
            raise output
        yield output

    def call(self, method, *arguments, **fields):
        return asyncio.run(getattr(self._methods, method)(*arguments, **fields))

    def embed(self, texts, **fields):
        return torch.tensor([one.outputs.embedding for one in self.call("embed", texts, **fields)])

    def score(self, *texts, **fields):
        return torch.tensor([one.outputs.score for one in self.call("score", *texts, **fields)])


@pytest.fixture
def local():
    with ExitStack() as stack:
        yield lambda folder, **options: Local(
            stack.enter_context(Engine(folder, ["pooling"], **options)), folder
        )
