"""Images in chat. Most of its modules import torch, so they load only for a model with a tower."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from hookhost_vision.families import Family, find_family
from hookhost_vision.idefics3 import text_family
from hookspecs import (
    ConfigError,
    MediaEncoder,
    MediaReader,
    Options,
    Plugin,
    Tokenizer,
    hookimpl,
    option,
)
from hookspecs.models import Builder, ModelConfig
from hookspecs.validation import describe

logger = logging.getLogger(__name__)


class Vision(Plugin):
    """Take images in chat, with SmolVLM, Gemma 3, Gemma 4 and Qwen3.5."""

    requires_api = (1, 1)

    class Options(Options, frozen=True):
        allowed_media_domains: Annotated[
            tuple[str, ...], option("The hosts, as HOST or HOST:PORT, to fetch images from.")
        ] = ()
        max_images: Annotated[
            int, Meta(ge=0), option("The most images in a request. 0 leaves the tower unloaded.")
        ] = 32
        mm_processor_kwargs: Annotated[
            dict[str, Any],
            option("Settings for the model's image processor.", changes_results=True),
        ] = {}  # noqa: RUF012

    options: Options

    @hookimpl
    def host_model_family(self, raw_config: Mapping[str, Any]) -> ModelConfig | None:
        return text_family(raw_config)

    @hookimpl
    def host_media_reader(self, folder: Path, tokenizer: Tokenizer) -> MediaReader | None:
        if not (family := self._family(folder)):
            return None
        from hookhost_vision.reader import Reader

        try:
            return Reader(
                family, tokenizer, self.options.allowed_media_domains, self.options.max_images
            )
        except Exception as error:
            self._serve_text("image processor", error)
            return None

    @hookimpl
    def host_media_encoder(self, builder: Builder, folder: Path) -> MediaEncoder | None:
        if not (family := self._family(folder)):
            return None
        from hookhost_vision.encoder import Encoder, Tower

        try:
            tower = Tower(family, builder)
        except Exception as error:
            self._serve_text("vision tower", error)
            return None
        return Encoder(family, tower.declare(), builder.ops.device)

    def _family(self, folder: Path) -> Family | None:
        options = self.options
        return find_family(folder, options.mm_processor_kwargs) if options.max_images else None

    def _serve_text(self, part: str, error: Exception) -> None:
        """A checkpoint still starts without its tower, unless the flags have asked for images."""
        if self.options.mm_processor_kwargs or self.options.allowed_media_domains:
            raise ConfigError(f"the {part} failed: {describe(error)}") from error
        logger.warning("Serving only text: the %s failed: %s", part, describe(error))
