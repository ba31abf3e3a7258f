"""Compares an engine with transformers, and runs a model with no engine."""

import json
from itertools import accumulate

import torch
from transformers import AutoModelForCausalLM

from hookspecs import Config
from hookspecs.model_files import read_json
from hookspecs.ops import PagedBatch
from hookspecs.testing import FakeWorker
from host.models.parallel import Ranks
from host.ops import select_ops
from host.plugins.claims import claims_of, with_claimants
from host.plugins.manager import Plugins
from host.plugins.settings import Settings
from host.worker.family import find_family
from host.worker.inputs import grams
from host.worker.loading import load_model
from host.worker.orders import Pass, Place
from support import request

BLOCKS = 4


def worst_error(engine, model, prompts, new_tokens=8, **fields):
    """Over each prompt token, each new token, and the five likeliest at every position."""
    asked = [
        request(p, max_tokens=new_tokens, seed=1, logprobs=5, prompt_logprobs=5, **fields)
        for p in prompts
    ]
    errors = []
    for prompt, outputs in zip(prompts, engine.run(*asked), strict=True):
        tokens = prompt + [output.token_ids[0] for output in outputs]
        odds = [*outputs[0].prompt_logprobs, *(output.logprobs[0] for output in outputs)]
        with torch.inference_mode():
            expected = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
        for row, token, entry in zip(expected, tokens[1:], odds, strict=True):
            errors += [abs(row[id] - value) for id, value in [(token, entry.logprob), *entry.top]]
            errors.append(abs(row.max() - entry.top[0][1]))
    return float(torch.stack(errors).max())


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, ranks=None, ops="native", checkpoint=None, **options):
    raw, config = read_json(folder / "config.json"), Config(**options)
    plugins = Plugins(with_claimants(Settings(config, {}), claims_of(raw)))
    offer = {"worker": FakeWorker(**options), "raw_config": raw}
    family = find_family(raw, plugins, lambda n: plugins.call(n, "host_model_family", **offer))
    where = select_ops(ops, 1), ranks or Ranks(), Place()
    return load_model(folder, family, config, *where, given=checkpoint)


def new_caches(loaded, fill=0.0, blocks=BLOCKS):
    kinds = [group.block for group in loaded.model.state_groups]
    return [torch.full((blocks, *block.shape), fill, dtype=block.dtype) for block in kinds]


@torch.inference_mode()
def forward(loaded, caches, *chunks, every_row=True, before=()):
    """Every token's logits. A chunk is its tokens, their first position, and its blocks.

    `before` are the tokens that precede each chunk, for a model with n-gram embeddings.
    """
    rows = accumulate((len(tokens) for tokens, _, _ in chunks), initial=0)
    tables = accumulate((len(blocks) for _, _, blocks in chunks), initial=0)
    places = [(row, len(c[0]), c[1], at) for c, row, at in zip(chunks, rows, tables, strict=False)]
    blocks = torch.tensor([block for chunk in chunks for block in chunk[2]]).int()
    state = [PagedBatch(cache, torch.tensor(places).int(), blocks) for cache in caches]
    tokens = torch.tensor([token for chunk in chunks for token in chunk[0]]).int()
    for table in loaded.tables:
        history = [before[-table.context :] if table.context else []] * len(chunks)
        spans = [(start, len(own)) for own, start, _ in chunks]
        table.prefetch(grams(Pass(tokens.tolist(), spans, [], [], history), table.context))
    return loaded.model.logits(loaded.model.forward(tokens, state, every_row))


def logprobs(folder, prompts, **options):
    model, found = load(folder, **options), []
    for tokens in prompts:
        blocks = range(len(tokens) // 32 + 1)
        found.append(forward(model, new_caches(model, blocks=len(blocks)), (tokens, 0, blocks)))
    return torch.stack(found).log_softmax(-1)
