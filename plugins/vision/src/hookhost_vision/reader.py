"""Turns an image's URL into its placeholders and its items, in the API process."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Collection

import numpy as np
from safetensors.numpy import save

from hookhost_vision.families import Family, Item
from hookhost_vision.pictures import decode
from hookhost_vision.sources import load
from hookspecs import Media, Reading, RequestError, Tokenizer

CACHE_BYTES = 256 * 2**20


class Reader:
    """Implements `MediaReader`. A chat sends its images again each turn, so it keeps the latest."""

    def __init__(
        self, family: Family, tokenizer: Tokenizer, domains: Collection[str], max_images: int
    ) -> None:
        self._family, self._tokenizer, self._domains = family, tokenizer, domains
        self._cache: OrderedDict[bytes, Reading] = OrderedDict()
        self._lock = threading.Lock()
        self.max_images = max_images
        self.marker = family.marker(self._spell)
        self._spell(family.config.image_token_id)
        _ = family.processor  # Importing it takes seconds, which no request should wait for.

    def read(self, url: str) -> Reading:
        file = load(url, self._domains)
        key, cache = hashlib.sha256(file).digest(), self._cache
        with self._lock:
            if key in cache:
                cache.move_to_end(key)
                return cache[key]
        image = decode(file)
        try:
            text, items = self._family.cut(image, self._spell)
        except ValueError as error:
            raise RequestError(f"the model's image processor refused it: {error}") from None
        reading = Reading(text, [*map(self._media, items)])
        with self._lock:
            cache[key] = reading
            while sum(len(item.data) for one in cache.values() for item in one.items) > CACHE_BYTES:
                cache.popitem(last=False)
        return reading

    def _spell(self, token_id: int) -> str:
        text = self._tokenizer.decode([token_id])
        if self._tokenizer.encode(text * 2, add_special_tokens=False) != [token_id] * 2:
            raise ValueError(f"the tokenizer has no special token with the id {token_id}")
        return text

    def _media(self, item: Item) -> Media:
        arrays = {
            name: np.ascontiguousarray(values, np.uint8 if name == "pixel_values" else np.int64)
            for name, values in item.inputs.items()
        }
        return Media(
            data=save(arrays),
            placeholder=self._family.config.image_token_id,
            length=item.length,
            causal=self._family.causal,
            columns=item.columns,
            stand_in=self._family.stand_in,
        )
