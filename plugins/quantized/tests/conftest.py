"""Writes quantized checkpoints. The codes are random, so the exact weights are known."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(codes, bits):
    """Each row as int32 words, lowest bit first."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = functional.pad(stream, (0, -stream.shape[1] % 32)).unflatten(1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).int()


def random_scales(grid, width, size, dtype):
    """For codes of about this size, they give weights that keep a layer's input's scale."""
    return ((torch.rand(grid) + 0.5) / size / width**0.5).to(dtype)


def integers(rows, width, bits, group_size, symmetric, act_order=False):
    group_size = group_size if group_size > 0 else width
    grid, top = (rows, math.ceil(width / group_size)), 2**bits
    codes = torch.randint(top, (rows, width))
    zeros = torch.full(grid, top // 2) if symmetric else torch.randint(top, grid)
    scales = random_scales(grid, width, top / 2, torch.float16)
    g_idx = (torch.randperm(width) if act_order else torch.arange(width)) // group_size
    return codes, zeros, scales, g_idx.int(), (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def gptq(rows, width, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    codes, zeros, scales, g_idx, weight = integers(rows, width, bits, group_size, sym, desc_act)
    qzeros = pack(zeros.T, bits)
    if checkpoint_format == "gptq":
        ones = pack(torch.ones_like(zeros.T), bits)
        qzeros = pack(zeros.T - 1, bits) if bits == 3 else qzeros - ones
    tensors = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": g_idx}, weight


def awq(rows, width, group_size=32):
    codes, zeros, scales, _, weight = integers(rows, width, 4, group_size, symmetric=False)
    order = torch.arange(rows).view(-1, 4, 2).mT.flatten()
    tensors = {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4)}
    return tensors | {"scales": scales.T}, weight


def pack_quantized(rows, width, num_bits, group_size=-1, symmetric=True, actorder=None, **_):
    codes, zeros, scales, g_idx, weight = integers(
        rows, width, num_bits, group_size, symmetric, actorder
    )
    tensors = {"weight_packed": pack(codes, num_bits), "weight_scale": scales}
    tensors["weight_shape"] = torch.tensor([rows, width])
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, num_bits).T
    return tensors | ({"weight_g_idx": g_idx} if actorder else {}), weight


def int_quantized(rows, width, symmetric=True, **_):
    codes, zeros, scales, _, weight = integers(rows, width, 8, -1, symmetric)
    tensors = {"weight": (codes - 128).char(), "weight_scale": scales, "input_scale": torch.ones(1)}
    return tensors | ({} if symmetric else {"weight_zero_point": (zeros - 128).char()}), weight


def float8(rows, width, block=None, scale="weight_scale", ue8m0=False):
    down, across = block or (rows, width)
    grid = math.ceil(rows / down), math.ceil(width / across)
    codes = (torch.randn(rows, width) * 64).to(FP8)
    scales = random_scales(grid, width, 64, torch.float8_e8m0fnu if ue8m0 else torch.float32)
    spread = scales.float()[torch.arange(rows) // down][:, torch.arange(width) // across]
    return {"weight": codes, scale: scales if block else scales.view(())}, codes.float() * spread


def float_quantized(rows, width, strategy, block_structure=None, **_):
    return float8(rows, width, (1, width) if strategy == "channel" else block_structure)


def mxfp4(rows, width):
    codes = torch.randint(16, (rows, width))
    exponents = torch.randint(121, 124, (rows, width // 32))
    weight = E2M1[codes] * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)
    blocks = pack(codes, 4).view(torch.uint8).view(rows, -1, 16)
    return {"weight_blocks": blocks, "weight_scales": exponents.byte()}, weight


def mxfp4_pack_quantized(rows, width, **_):
    tensors, weight = mxfp4(rows, width)
    packed = tensors["weight_blocks"].flatten(1)
    return {"weight_packed": packed, "weight_scale": tensors["weight_scales"]}, weight


def flat(write, **fields):
    return {"quant_method": write.__name__, **fields}, partial(write, **fields)


def compressed(write, **weights):
    config = {"quant_method": "compressed-tensors", "format": write.__name__.replace("_", "-")}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return config | {"config_groups": groups}, partial(write, **weights)


def block_fp8(block, **more):
    config = {"quant_method": "fp8", "weight_block_size": block}
    return config, partial(float8, block=block, scale="weight_scale_inv", **more)


SCHEMES = {
    "gptq": flat(gptq, bits=4, group_size=32),
    "gptq 2": flat(gptq, bits=2, group_size=16, sym=False),
    "gptq 3": flat(gptq, bits=3, group_size=-1, sym=False, desc_act=True),
    "gptq 8": flat(gptq, bits=8, group_size=48, sym=False),
    "gptq act-order": flat(gptq, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq_v2": flat(gptq, bits=4, group_size=32, sym=False, checkpoint_format="gptq_v2"),
    "awq": flat(awq, group_size=32),
    "w4a16": compressed(pack_quantized, num_bits=4, group_size=32),
    "w4a16 act-order": compressed(
        pack_quantized, num_bits=4, group_size=32, symmetric=False, actorder="group"
    ),
    "w8a16": compressed(pack_quantized, num_bits=8, strategy="channel"),
    "w8a8": compressed(int_quantized, strategy="channel"),
    "w8a8 asymmetric": compressed(int_quantized, strategy="channel", symmetric=False),
    "float tensor": compressed(float_quantized, type="float", strategy="tensor"),
    "float channel": compressed(float_quantized, type="float", strategy="channel"),
    "float block": compressed(
        float_quantized, type="float", strategy="block", block_structure=[48, 48]
    ),
    "float mxfp4": compressed(mxfp4_pack_quantized, type="float", num_bits=4, group_size=32),
    "fp8": ({"quant_method": "fp8"}, float8),
    "fp8 block": block_fp8([32, 32]),
    "fp8 edges": block_fp8([48, 96]),
    "fp8 ue8m0": block_fp8([128, 128], ue8m0=True),
    "mxfp4": flat(mxfp4),
}
MAIN = {"gptq act-order", "awq", "w4a16", "fp8 edges", "mxfp4"}


class Pair:
    """The tensors of a quantized checkpoint, and those of a plain one with the same weights."""

    def __init__(self, source, root, scheme, only="_proj.weight"):
        self._source, self._root = source, root
        self.config, self._write = SCHEMES[scheme]
        self.plain = load_file(source / "model.safetensors")
        self.tensors, self.quantized = dict(self.plain), set()
        for name in sorted(self.plain):
            if only in name and self.plain[name].ndim == 2:
                self.quantize(name)

    def quantize(self, name, **changes):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(self.quantized))
            tensors, self.plain[name] = self._write(*self.plain[name].shape, **changes)
        self.quantized.add(name)
        self.tensors.pop(name, None)
        self.tensors |= {name.removesuffix("weight") + key: one for key, one in tensors.items()}

    def quantize_stack(self, name):
        """Of experts that are stored as [count, inputs, outputs]."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            experts = [self._write(*one.T.shape) for one in self.tensors.pop(name)]
        self.plain[name] = torch.stack([weight.T for _, weight in experts])
        for key in experts[0][0]:
            stack = torch.stack([tensors[key] for tensors, _ in experts])
            self.tensors[name + key.removeprefix("weight")] = stack

    def save(self, **config):
        config = {"quantization_config": self.config} | config
        return self._save("quantized", self.tensors, config)

    def save_plain(self):
        return self._save("plain", self.plain, {})

    def _save(self, name, tensors, changes):
        folder = shutil.copytree(self._source, self._root / name, dirs_exist_ok=True)
        kept = {key: one.contiguous().clone() for key, one in tensors.items() if one is not None}
        save_file(kept, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(config))
        return folder


@pytest.fixture
def make_pair(tiny_checkpoint, tmp_path):
    def make(scheme, family="llama", only="_proj.weight", **config):
        mixed = "qwen3_5", "qwen3_next", "qwen4_exp", "gemma4"
        layers = {} if family in mixed else {"num_hidden_layers": 1}
        return Pair(tiny_checkpoint(family, **layers, **config), tmp_path, scheme, only)

    return make


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture(
    params=[pytest.param(one, marks=() if one in MAIN else pytest.mark.slow) for one in SCHEMES]
)
def served_scheme(request):
    return request.param
