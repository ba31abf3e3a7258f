"""Random quantized matrices, in every form that the kernels treat differently."""

import math

import torch

from hookspecs.checkpoints import QuantizedMatrix

TABLE = [-128, -90, -70, -50, -35, -20, -10, 0, 1, 12, 25, 40, 55, 70, 90, 127]
FORMS = {
    "one zero": {"bits": 4, "block_size": 32, "zeros": 8},
    "five bits": {"bits": 5, "block_size": 32, "offsets": True},
    "six bits": {"bits": 6, "block_size": 64, "zeros": 32, "dtype": torch.bfloat16},
    "eight bits": {"bits": 8, "block_size": 32, "zeros": 128},
    "a scale a row": {"bits": 8, "block_size": 2**20, "zeros": True, "dtype": torch.float32},
    "two levels": {"bits": 4, "block_size": 256, "offsets": True, "groups": 32},
    "halves": {"bits": 6, "block_size": 256, "zeros": 32, "groups": 16},
    "three bits": {"bits": 3, "block_size": 256, "zeros": 4, "groups": 16},
    "wide halves": {"bits": 8, "block_size": 256, "zeros": 100, "groups": 16},
    "table": {"bits": 4, "block_size": 256, "table": TABLE, "groups": 32},
    "zeros": {"bits": 4, "block_size": 128, "zeros": True},
    "odd blocks": {"bits": 4, "block_size": 20, "zeros": True},
    "scattered": {"bits": 4, "block_size": 128, "zeros": True, "columns": True},
    "float8": {"bits": 8, "block_size": 128, "fp8": True, "dtype": torch.float32},
}


def random_matrix(form, rows, width, seed=0):
    """Its weights are about `width ** -0.5` in size."""
    fields, generator = dict(FORMS[form]), torch.Generator().manual_seed(seed)
    blocks, top = math.ceil(width / fields["block_size"]), 2 ** fields["bits"]
    dtype, group_size = fields.pop("dtype", torch.float16), fields.pop("groups", None)

    def whole(low, high, count, kind):
        return torch.randint(low, high, (rows, count), generator=generator).to(kind)

    codes, size = whole(0, top, width, torch.uint8), 256 if "table" in fields else top
    if fields.pop("fp8", False):
        codes = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn)  # Not NaN.
    if group_size:
        fields["group_size"], size = group_size, size * 20
        low = 0 if "offsets" in fields else -32
        fields["group_scales"] = whole(low, 32, width // group_size, torch.int8)
    scales = ((torch.rand(rows, blocks, generator=generator) + 2) / size / width**0.5).to(dtype)
    if fields.get("zeros") is True:
        fields["zeros"] = whole(top // 4, top * 3 // 4, blocks, torch.uint8)
    if "offsets" in fields:
        fields["offsets"] = scales * -(top // 2)
        fields["group_offsets"] = group_size and whole(0, 32, width // group_size, torch.int8)
    if "columns" in fields:
        fields["columns"] = torch.randperm(width, generator=generator).int()
    return QuantizedMatrix(codes=codes, scales=scales, **fields)
