"""Embeddings and reranking, from encoders and from decoders."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookspecs import ApiContext, Plugin, Pooler, hookimpl
from hookspecs.checkpoints import Checkpoint
from hookspecs.models import Builder, ModelConfig

if TYPE_CHECKING:
    from fastapi import APIRouter


class Pooling(Plugin):
    """Serve embeddings and reranking, from encoders and from decoders."""

    requires_api = (1, 1)

    @hookimpl
    def host_checkpoint(self, folder: Path, raw_config: Mapping[str, Any]) -> Checkpoint | None:
        from hookhost_pooling.checkpoint import with_modules

        return None if raw_config.get("quantization_config") else with_modules(folder)

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        from hookhost_pooling.families import FAMILIES

        family = FAMILIES.get(str(raw_config["model_type"]))
        return family.parse(raw_config) if family else None

    @hookimpl
    def host_pooler(self, builder: Builder, folder: Path) -> Pooler:
        from hookhost_pooling.pooler import RecipePooler
        from hookhost_pooling.recipe import read_recipe

        return RecipePooler(read_recipe(folder), builder)

    @hookimpl
    def host_routes(self, api: ApiContext) -> APIRouter:
        from hookhost_pooling.routes import pooling_routes

        return pooling_routes(api)

    @hookimpl
    def host_llm_methods(self, api: ApiContext) -> Mapping[str, Callable[..., Awaitable[object]]]:
        from hookhost_pooling.methods import Methods

        methods = Methods(api)
        return {"embed": methods.embed, "rerank": methods.rerank, "score": methods.score}
