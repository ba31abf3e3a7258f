"""Moves small tensors between the host and a device without making the host wait."""

from collections.abc import Callable

import torch
from torch import Tensor

CPU = torch.device("cpu")


def _staged(values: Tensor, device: torch.device) -> Tensor:
    """torch's pool of pinned memory does not reuse a buffer before its copy has run."""
    return values if values.device == device else values.pin_memory()


def upload(values: Tensor, device: torch.device) -> Tensor:
    return values if device == CPU else _staged(values, device).to(device, non_blocking=True)


def fill(buffer: Tensor, values: Tensor) -> None:
    """Overwrite the first rows of a buffer, once the work that is queued has read them."""
    if buffer.device == CPU:  # numpy has less code to fetch, after a step has emptied the caches.
        buffer.numpy()[: values.shape[0]] = values.numpy()
    else:
        buffer[: len(values)].copy_(_staged(values, buffer.device), non_blocking=True)


def download(values: Tensor) -> Callable[[], list[int]]:
    """The result waits for the work that is queued now, and not for what is queued later."""
    if values.device == CPU:
        return values.tolist
    pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True)
    pinned.copy_(values, non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()

    def wait() -> list[int]:
        arrived.synchronize()
        return pinned.tolist()

    return wait


def synchronize(device: torch.device) -> None:
    """Wait for the model's work only: a plugin's stream may be waiting for another machine."""
    if device != CPU:
        torch.cuda.current_stream(device).synchronize()
