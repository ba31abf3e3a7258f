"""Finding a model's files on the disk, and refusing bad ones."""

import gguf
import numpy as np
import pytest

from hookhost_gguf import header
from hookhost_gguf.index import read_index
from hookhost_gguf.names import choose
from hookspecs import ConfigError


@pytest.fixture
def refused(source):
    def check(model, cause):
        with pytest.raises(ConfigError, match=cause) as caught:
            source(model)
        assert "\n" not in str(caught.value)

    return check


@pytest.fixture
def parts(draft, tmp_path):
    draft().write(tmp_path / "m-Q8_0.gguf", "Q8_0", split_max_tensors=15)
    return sorted(tmp_path.glob("*.gguf"))


def test_the_header_is_the_gguf_packages(draft, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "FIRST_READ", 30)
    path = draft().write(tmp_path / "m.gguf", "Q4_0")
    ours, theirs = header.read_header(path), gguf.GGUFReader(path)
    for key, value in ours.metadata.items():
        assert value == pytest.approx(theirs.fields[key].contents())
    places = {t.name: (t.data_offset, t.n_bytes, tuple(t.shape[::-1])) for t in theirs.tensors}
    assert {name: (s.offset, s.size, s.shape) for name, s in ours.tensors.items()} == places


def test_any_part_or_the_folder_gives_a_split_model(parts, source, tmp_path):
    first, *others = (read_index(source(one)) for one in [*parts, tmp_path, f"{tmp_path}:q8_0"])
    assert others == [first] * 4
    assert {entry.spans[0].file for entry in first.values()} == set(map(str, parts))


def test_a_file_without_the_suffix_is_known_by_its_first_bytes(draft, source, tmp_path):
    assert read_index(source(draft().write(tmp_path / "sha256-0a1b")))


def test_a_missing_or_renamed_part_is_named(parts, refused, tmp_path):
    parts[1].rename(tmp_path / "renamed.gguf")
    refused(parts[0], r"00002-of-00003\.gguf is missing")
    refused(tmp_path, r"lacks m-Q8_0-00002-of-00003\.gguf")
    refused(tmp_path / "renamed.gguf", r"split\.count 3, which its name does not match")


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [(None, "m-Q4_K_M"), ("f16", "model.F16"), ("Q5_K_XL", "UD/m-UD-Q5_K_XL"), ("bf16", "m-BF16")],
)
def test_a_tag_picks_a_file(tag, chosen):
    names = "m-UD-Q4_K_M m-Q4_K_M m-BF16 model.F16 mmproj-F16 UD/m-UD-Q5_K_XL mtp-Q4_K_M imatrix"
    assert choose("repo", [f"{name}.gguf" for name in names.split()], tag) == [f"{chosen}.gguf"]


def test_other_models_are_declined(source, tiny_checkpoint, tmp_path):
    (tmp_path / "tiny-GGUF").symlink_to(tiny_checkpoint())
    assert source(tmp_path / "tiny-GGUF") is source("owner/plain") is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], r"is truncated: it has \d+ of \d+ bytes"),
        (lambda data: data[:2000], "truncated within its header"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\1" + data[5:], "version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "corrupt header"),
        (
            lambda data: (
                data[: (at := data.index(b"output_norm.weight") + 30)] + b"\xc8" + data[at + 1 :]
            ),
            "output_norm.weight has the unknown type 200",
        ),
    ],
)
def test_a_damaged_file_is_refused(change, cause, draft, refused, tmp_path):
    path = draft().write(tmp_path / "m.gguf")
    path.write_bytes(change(path.read_bytes()))
    refused(path, cause)


def test_a_missing_file_is_refused(refused, tmp_path):
    refused(tmp_path / "none.gguf", "does not exist")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "architecture 'mamba' is unknown"),
        ("general.architecture", "clip", "projector"),
        ("general.type", "adapter", "is an adapter"),
        ("tokenizer.ggml.pre", "new", "pre-tokenizer 'new' is unknown.*--tokenizer"),
        ("tokenizer.ggml.pre", None, "does not name its pre-tokenizer"),
        ("tokenizer.ggml.model", "bert", "tokenizer 'bert' is unknown"),
        ("tokenizer.ggml.model", "none", "has no tokenizer"),
        ("llama.rope.scaling.type", "yarn", "rope.scaling.type is 'yarn'"),
        ("llama.rope.dimension_count", 16, "rope.dimension_count is 16"),
        ("llama.expert_count", 8, "Mixtral"),
        ("llama.attention.causal", False, "causal is False"),
        ("llama.pooling_type", 3, "pooling_type is 3"),
        ("llama.attention.head_count", [4, 4, 2, 2], "differs between layers"),
        ("llama.attention.head_count", 0, "must be positive"),
        ("llama.block_count", "many", "block_count is not valid"),
        ("llama.context_length", None, "lacks llama.context_length"),
        ("prism.hadamard.version", 1, "rotated"),
    ],
)
def test_metadata_is_refused_by_name(key, value, cause, draft, refused, source, tmp_path):
    model = draft()
    model.metadata[key] = value
    refused(path := model.write(tmp_path / "m.gguf"), cause)
    if key.startswith("tokenizer."):
        assert not (source(path, tokenizer="other") / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("rope_freqs.weight", np.float32([1, 3, 2, 4] * 4), "neither llama3 nor proportional"),
        ("blk.0.attn_sinks.weight", np.ones(4, np.float32), "attn_sinks.weight has no place"),
        ("blk.0.attn_q.weight", np.ones((5, 4), np.float32), r"has shape \(5, 4\)"),
        ("output.weight", ("Q8_K", np.zeros((1, 292), np.uint8)), "has the type Q8_K"),
    ],
)
def test_a_tensor_is_refused_by_name(name, values, cause, draft, refused, tmp_path):
    model = draft()
    model.tensors[name] = values
    refused(model.write(tmp_path / "m.gguf"), cause)
