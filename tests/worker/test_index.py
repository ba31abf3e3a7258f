"""A checkpoint's index decides what is loaded from where."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from hookspecs import ConfigError
from support import Engine, request

NORM = "model.norm.weight"


def answer(folder):
    return Engine(folder).run(request([5, 6], max_tokens=3, temperature=0, logprobs=0))


@pytest.fixture
def shard(tiny_checkpoint, tmp_path):
    """Saves the norm in one file and the rest in another, each with a stale copy of a tensor."""
    shutil.copytree(tiny_checkpoint(), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    stale = {name: tensor + 1 for name, tensor in tensors.items()}
    (tmp_path / "model.safetensors").unlink()

    def shard(*others, **places):
        save_file(tensors | {NORM: stale[NORM]}, tmp_path / "a.safetensors")
        head = {"lm_head.weight": stale["lm_head.weight"]}
        save_file({NORM: tensors[NORM]} | head, tmp_path / "b.safetensors")
        for name in others:
            save_file(stale, tmp_path / name)
        places = dict.fromkeys(tensors, "a.safetensors") | {NORM: "b.safetensors"} | places
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return tmp_path

    return shard


@pytest.mark.parametrize("others", [[], ["model.safetensors"], ["consolidated.safetensors"]])
def test_stale_copies_are_left_out(shard, tiny_checkpoint, others):
    assert answer(shard(*others)) == answer(tiny_checkpoint())


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("b.safetensors", "the index puts model.embed_tokens.weight in b.safetensors, which lacks"),
        ("../a.safetensors", "outside the model's folder"),
    ],
)
def test_a_wrong_index_is_named(shard, place, message):
    with pytest.raises(ConfigError, match=message):
        Engine(shard(**{"model.embed_tokens.weight": place}))


def test_without_an_index_two_copies_are_refused(shard, tmp_path):
    (shard() / "model.safetensors.index.json").unlink()
    with pytest.raises(ConfigError, match="no index says which to use"):
        Engine(tmp_path)
