"""A plugin that does what its author would try first."""

import asyncio
import logging
import threading
from contextlib import aclosing

from hookspecs import Export, Plugin, hookimpl
from hookspecs.testing import make_request

logger = logging.getLogger(__name__)

BAD_END = {"fail_to_clean_up": True}


def fail():
    raise KeyError("a bug")


class Novice(Plugin):
    requires_api = (1, 0)

    @hookimpl
    def host_worker_prepare(self):
        import transformers

        class NoviceConfig(transformers.LlamaConfig):
            model_type = "novice"

        class NoviceForCausalLM(transformers.LlamaForCausalLM):
            config_class = NoviceConfig

        transformers.AutoConfig.register("novice", NoviceConfig)
        transformers.AutoModelForCausalLM.register(NoviceConfig, NoviceForCausalLM)

    @hookimpl
    def host_worker_init(self, worker):
        worker.expose("double", lambda x: 2 * x)

    @hookimpl
    def host_engine_init(self, engine):
        logger.info("Novice's engine")
        engine.expose("double", lambda x: 2 * x)

    @hookimpl
    def host_kv_connector(self):
        return Connector()

    @hookimpl
    def host_wrap_generate(self, generate):
        async def wrapper(request):
            try:
                async for output in generate(request):
                    yield output
            finally:
                if request.extensions == BAD_END:
                    fail()

        return wrapper

    @hookimpl
    def host_routes(self, api):
        from fastapi import APIRouter

        logger.info("Novice's routes")
        api.on_refusal(lambda _, e: logger.info("Refused with %s for %s: %s", e.status, e.field, e))
        router = APIRouter()

        @router.get("/call/{where}/{name}")
        async def call(where: str, name: str):
            function = getattr(api, f"call_{where}")
            return [await function(name, {"x": 2}), await function(name, x=2)]

        @router.get("/stray")
        async def stray():
            threading.Thread(target=fail).start()
            asyncio.get_running_loop().call_soon(fail)

        @router.get("/dawdle")
        async def dawdle():
            async def chunks():
                asked = make_request([5], max_tokens=3000, ignore_eos=True, extensions=BAD_END)
                async with aclosing(api.generate(asked)) as outputs:
                    await anext(outputs)
                    yield b"begun"
                    await asyncio.Future()

            return api.reply(chunks(), stream=True)

        return router


class Connector:
    def match(self, request):
        return 0

    def load(self, request, lease):
        raise AssertionError("it matches nothing")

    def forget(self, request, failure):
        pass

    def wants_export(self, request):
        return "export" in request.request.extensions

    def export(self, request, lease):
        return Export(ticket=b"")
