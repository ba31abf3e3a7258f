"""Loads and unloads adapters, for the routes and for `LLM`."""

import asyncio
import os

from hookhost_lora.config import AdapterConfig
from hookhost_lora.files import find_adapter, naming
from hookspecs import ApiContext, Config, RequestError

LONGEST_NAME = 256


def check_adapter(config: Config, name: str, path: str) -> None:
    """Download it, and refuse what its config alone shows, so that no worker waits for either."""
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_NAME):
        raise RequestError(f"an adapter's name has 1 to {LONGEST_NAME} characters", "lora_name")
    if name == (config.served_model_name or config.model):
        raise RequestError(f"{name!r} is the model's name; give the adapter another", "lora_name")
    with naming(name):
        AdapterConfig.read(find_adapter(path))


async def load_adapter(
    api: ApiContext, lora_name: str, lora_path: str | os.PathLike[str], load_inplace: bool = False
) -> None:
    """Serve a PEFT folder or a hub id. With `load_inplace`, it may replace another."""
    path = os.fspath(lora_path)
    await asyncio.to_thread(check_adapter, api.config, lora_name, path)
    await api.call_workers("load", {"name": lora_name, "path": path, "replace": load_inplace})


async def unload_adapter(api: ApiContext, lora_name: str) -> None:
    """Refuse new requests for it. Those that have begun finish."""
    await api.call_workers("unload", {"name": lora_name})
