"""Moves small tensors between the host and a device without making the host wait."""

from collections.abc import Callable
from typing import Any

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


class Readback:
    """Brings all of a step's results to the host in one copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []
        self._arrived: torch.cuda.Event | None = None

    def add(self, values: Tensor) -> Callable[[], Any]:
        """`values` have 32 bits each. After `wait`, the result gives them as lists."""
        index = len(self._tensors)
        self._tensors.append(values)
        return lambda: self._tensors[index].tolist()

    def send(self) -> None:
        if self._device == CPU:
            return
        if there := self._tensors:
            words = [one.flatten().view(torch.int32) for one in there]
            sizes = [len(one) for one in words]
            pinned = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=True)
            pinned.copy_(torch.cat(words) if words[1:] else words[0], non_blocking=True)
            self._tensors = [
                part.view(one.dtype).view(one.shape)
                for one, part in zip(there, pinned.split(sizes), strict=True)
            ]
        self._arrived = torch.cuda.Event()
        self._arrived.record()

    def wait(self) -> None:
        """For the work that was queued before `send`, and not for what has been queued since."""
        if self._arrived:
            self._arrived.synchronize()


def synchronize(device: torch.device) -> None:
    """Wait for the model's work only: a plugin's stream may be waiting for another machine."""
    if device != CPU:
        torch.cuda.current_stream(device).synchronize()
