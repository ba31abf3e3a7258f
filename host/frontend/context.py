"""What a plugin is given in the API process."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hookspecs import ConfigError
from host.frontend.frontend import Frontend
from host.plugins.manager import PluginContext
from host.runtime.messages import CallWorkers
from host.worker.orders import Invoke

Listener = Callable[[Mapping[str, Any]], object]
Context = TypeVar("Context", bound="ApiContext")


class ApiContext(PluginContext):
    """Implements `hookspecs.ApiContext`."""

    def __init__(self, name: str, frontend: Frontend) -> None:
        super().__init__(name, frontend.services)
        self.refusal_listeners: list[Listener] = []
        self.on_refusal = self.refusal_listeners.append
        self._frontend = frontend

    async def call_engine(self, name: str, /, **kwargs: object) -> Any:
        return await self._frontend.engine.call(f"{self._name}.{name}", **kwargs)

    async def call_workers(
        self,
        name: str,
        arguments: Mapping[str, object] | None = None,
        *,
        timeout: float = 300,  # noqa: ASYNC109
        drain: bool = False,
    ) -> list[Any]:
        order = Invoke(f"{self._name}.{name}", dict(arguments or {}), float(timeout))
        await self._frontend.submit_barrier.between_calls(self._name)
        results: list[Any] = await self._frontend.engine.ask(
            lambda ticket: CallWorkers(ticket, order, bool(drain))
        )
        return results


def start_plugins(frontend: Frontend, kind: type[Context]) -> dict[str, Context]:
    """Make each plugin's context, and put its wrapper in front of the engine."""
    contexts = {name: kind(name, frontend) for name in frontend.plugins.names}
    for name, api in reversed(contexts.items()):
        hook = "host_wrap_generate"
        wrapper = frontend.plugins.call(name, hook, api=api, generate=frontend.generate)
        if callable(wrapper):
            frontend.wrap(name, wrapper)
        elif wrapper is not None:
            raise ConfigError(f"plugin {name}: {hook} must return a function")
    return contexts
