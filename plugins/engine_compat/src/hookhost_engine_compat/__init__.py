"""A hookhost plugin that puts the host's API in front of an engine with vLLM's interface."""

from hookhost_engine_compat.backend import CompatBackend
from hookhost_engine_compat.factory import bind_factory
from hookhost_engine_compat.options import CompatOptions
from hookspecs import Backend, Config, Plugin, hookimpl


class EngineCompat(Plugin):
    """Serve vLLM, or another engine with its AsyncLLM interface."""

    requires_api = (1, 0)
    Options = CompatOptions
    options: CompatOptions

    @hookimpl
    def host_generate_backend(self, config: Config) -> Backend | None:
        engine = self.options.engine
        if engine is None:
            return None
        build = bind_factory(engine, self.options.arguments_for(config))
        return CompatBackend(engine, build, self.options.engine_keywords)
