"""The trainer's side of an update."""

import socket
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, Self

import httpx
import torch
from torch import Tensor, distributed

from hookhost_worker_ext.channel import Channel, Spec, address_towards

Weights = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class UpdateError(RuntimeError):
    """The server refused an update or lost it. It still serves its old weights."""


class WeightSender:
    """Pushes weights to a server that runs with `--plugins worker_ext --admin`.

    The server's ranks connect back to `address`: by default, this machine's on the way to them.
    With a `gpu`, which no rank of the server may use, tensors travel from it by NCCL.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        address: str | None = None,
        packed: bool = False,
        gpu: torch.device | str | None = None,
        timeout: float = 120,
    ) -> None:
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # A reply has no deadline, since the server first waits for its running requests.
        patience = httpx.Timeout(timeout, read=None)
        self._http = httpx.Client(base_url=url, headers=headers, timeout=patience, trust_env=False)
        self._address = address or address_towards(self._http.base_url.host)
        self._packed = packed
        self._gpu = torch.device(gpu) if gpu else None
        self._timeout = timedelta(seconds=timeout)
        self._caller = ThreadPoolExecutor()
        self._channel: Channel | None = None

    def push(self, weights: Weights, version: str | None = None) -> None:
        """Replace these weights, such as a `state_dict()`. The others keep their values."""
        self.start()
        self.send(weights)
        self.finish(version)

    def start(self) -> None:
        self._request("POST", "/start_weight_update")

    def send(self, weights: Weights) -> None:
        """Between `start` and `finish`, as often as needed."""
        tensors = dict(weights)
        specs = [Spec(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
        info = {
            "names": list(tensors),
            "dtype_names": [str(spec.dtype).removeprefix("torch.") for spec in specs],
            "shapes": [spec.shape for spec in specs],
        }
        channel, self._channel = self._channel or self._connect(), None  # Kept only on success.
        reply = self._caller.submit(self._request, "POST", "/update_weights", update_info=info)
        while not channel.all_listen():
            if wait([reply], 0.002).done:
                reply.result()
        channel.send(specs, tensors)
        reply.result()
        self._channel = channel

    def finish(self, version: str | None = None) -> None:
        self._request("POST", "/finish_weight_update", weight_version=version)

    def close(self) -> None:
        self._channel = None
        self._caller.shutdown(wait=False)
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Channel:
        size = 1 + self._request("GET", "/get_world_size")["world_size"]
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        listener = socket.create_server((self._address, 0), family=family)
        port = listener.getsockname()[1]
        store = distributed.TCPStore(
            self._address,
            port,
            is_master=True,
            timeout=self._timeout,
            master_listen_fd=listener.detach(),
        )
        info = {"master_address": self._address, "master_port": port, "packed": self._packed}
        info |= {"rank_offset": 1, "world_size": size, "backend": "nccl" if self._gpu else "gloo"}
        reply = self._caller.submit(
            self._request, "POST", "/init_weight_transfer_engine", init_info=info
        )
        channel = Channel(store, 0, size, self._address, self._packed, self._gpu)
        reply.result()
        return channel

    def _request(self, method: str, path: str, **body: object) -> Any:
        response = self._http.request(method, path, json=body or None)
        if response.status_code == 404:
            raise UpdateError(f"{response.url} is missing; serve with --plugins worker_ext --admin")
        if not response.is_success:
            raise UpdateError(f"{path} answered {response.status_code}: {response.text}")
        return response.json()
