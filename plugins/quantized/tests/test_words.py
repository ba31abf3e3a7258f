"""Literal packed words, to which GPTQModel, auto-round, compressed-tensors and transformers
give these same weights.

The other tests pack their own files, so they could share a mistake with the plugin.
"""

import pytest
import torch
from safetensors.torch import save_file

from hookhost_quantized.checkpoint import open_checkpoint


def words(*rows):
    return torch.tensor(rows).int()


def halves(*shape):
    return torch.full(shape, 0.5, dtype=torch.float16)


def weights(codes, zeros):
    return (torch.tensor(codes) - torch.tensor(zeros)[:, None]) / 2


NIBBLES, CODES = 0xFEDC3210, [0, 1, 2, 3, 12, 13, 14, 15]
THREE_BITS = [0x88FAC688, 0xC688FAC6, 0xFAC688FA]
GPTQ = {"qweight": words([NIBBLES] * 8), "qzeros": words([0x7777770F]), "scales": halves(1, 8)}
ASYMMETRIC = {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}
MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
CASES = {
    "gptq": (  # The first zero point, 0, has borrowed from the second.
        {"quant_method": "gptq", "bits": 4, "group_size": 8},
        GPTQ,
        weights(CODES, [0, 2, 8, 8, 8, 8, 8, 8]),
    ),
    "gptq_v2": (
        {"quant_method": "gptq", "bits": 4, "group_size": 8, "checkpoint_format": "gptq_v2"},
        GPTQ,
        weights(CODES, [15, 0, 7, 7, 7, 7, 7, 7]),
    ),
    "gptq 3": (
        {"quant_method": "gptq", "bits": 3, "group_size": 32},
        {"qweight": words(*[THREE_BITS] * 32).T, "qzeros": words(THREE_BITS)}
        | {"scales": halves(1, 32)},
        weights([*range(8)] * 4, [1, 2, 3, 4, 5, 6, 7, 0] * 4),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 1},
        {"qweight": words([NIBBLES]), "qzeros": words([0x88888818]), "scales": halves(1, 8)},
        weights([[0], [12], [1], [13], [2], [14], [3], [15]], [8, 8, 1, 8, 8, 8, 8, 8]),
    ),
    "pack-quantized": (
        {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": ASYMMETRIC}}},
        {"weight_packed": words([NIBBLES], [NIBBLES]), "weight_zero_point": words([0x3A])}
        | {"weight_scale": halves(2, 1), "weight_shape": torch.tensor([2, 8])},
        weights(CODES, [10, 3]),
    ),
    "mxfp4": (
        {"quant_method": "mxfp4"},
        {"weight_blocks": words([[0x76543210, 0xFEDCBA98] * 2]).view(torch.uint8)}
        | {"weight_scales": torch.tensor([[129]]).byte()},
        torch.tensor([(MAGNITUDES + [-one for one in MAGNITUDES]) * 2]) * 4,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_words_have_these_weights(tmp_path, case):
    config, tensors, expected = CASES[case]
    named = {f"layer.{name}": one.contiguous() for name, one in tensors.items()}
    save_file(named, tmp_path / "model.safetensors")
    checkpoint = open_checkpoint(tmp_path, {"quantization_config": config})
    assert torch.equal(checkpoint.read("layer.weight").dequantize(), expected)
