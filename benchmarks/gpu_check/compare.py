"""Compares a back end's results with the reference's."""

from dataclasses import replace

import torch

from host.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
# Of the largest value: a few roundings to the type, or for float32 of sums in another order.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare(pairs, dtype=torch.float32):
    errors = [(ours.cpu().float() - true).abs().max() / true.abs().max() for ours, true in pairs]
    worst = float(torch.stack(errors).max())
    assert worst < TOLERANCE[dtype], f"the relative error is {worst:.2g}"
    return f"relative error {worst:.1e}"


def moved(norm, ops):
    return norm and replace(norm, weight=norm.weight.to(ops.device))
