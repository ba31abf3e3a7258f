"""The methods that plugins add to `LLM`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import wraps

from hookspecs import ConfigError
from host.frontend.context import ApiContext, start_plugins
from host.frontend.frontend import Frontend

Method = Callable[..., Awaitable[object]]


async def start_methods(frontend: Frontend, taken: Iterable[str]) -> dict[str, Method]:
    """Start the plugins on the event loop, as a server does, and collect their methods."""
    methods: dict[str, Method] = {}
    for plugin, api in start_plugins(frontend, ApiContext).items():
        offered = frontend.plugins.call(plugin, "host_llm_methods", api=api) or {}
        if not isinstance(offered, Mapping):
            raise ConfigError(f"plugin {plugin}: host_llm_methods must return a mapping")
        for name in offered.keys() & {*taken, *methods}:
            raise ConfigError(f"plugin {plugin}: LLM already has a method {name}")
        methods |= {name: _signed(plugin, method) for name, method in offered.items()}
    return methods


def _signed(plugin: str, method: Method) -> Method:
    """A script catches errors by their type, so the plugin's name goes in a note."""

    @wraps(method)
    async def signed(*args: object, **kwargs: object) -> object:
        try:
            return await method(*args, **kwargs)
        except Exception as error:
            error.add_note(f"It was raised in a method of plugin {plugin}.")
            raise

    return signed
