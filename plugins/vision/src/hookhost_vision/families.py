"""What differs between the families: how an image is cut into items, and spelt in a prompt."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from hookspecs.model_files import read_json

if TYPE_CHECKING:
    from PIL.Image import Image

Spell = Callable[[int], str]
"""From a token's id to its text."""


class Item(NamedTuple):
    """What the tower encodes at once."""

    inputs: Mapping[str, Any]
    """Arrays for `get_image_features`. The pixels are still bytes, a quarter of floats' size."""
    length: int
    columns: int = 0


class Family:
    processor_name: ClassVar[str]
    text_model: ClassVar[str] = "language_model"
    """The part of transformers' model that the host runs."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, settings

    @cached_property
    def config(self) -> Any:
        import transformers

        raw = read_json(self._folder / "config.json")
        raw.pop("quantization_config", None)
        return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(raw)

    @cached_property
    def processor(self) -> Any:
        import transformers

        kind = getattr(transformers, self.processor_name)
        if unknown := self._settings.keys() - kind.valid_kwargs.__annotations__:
            raise ValueError(f"--mm-processor-kwargs: it has no setting {min(unknown)}")
        own = self._folder / "preprocessor_config.json"
        whole = self._folder / "processor_config.json"
        nested = whole.exists() and read_json(whole).get("image_processor")
        return kind.from_dict({**(nested or read_json(own)), **self._settings})

    @property
    def causal(self) -> bool:
        return True

    @property
    def stand_in(self) -> int | None:
        return None

    def marker(self, spell: Spell) -> str:
        return spell(self.config.image_token_id)

    def cut(self, image: Image, spell: Spell) -> tuple[str, list[Item]]:
        """The text that replaces the marker, and the item of each of its runs."""
        raise NotImplementedError

    def channel_run(self, shape: tuple[int, ...]) -> int:
        """How many neighbouring values of the pixels belong to one colour."""
        return shape[-2] * shape[-1]

    def _process(self, image: Image, **settings: object) -> Any:
        return self.processor([image], do_rescale=False, do_normalize=False, **settings)


class Idefics3(Family):
    """Each tile is an item, and so is a small copy of the whole image."""

    processor_name = "Idefics3ImageProcessorPil"
    text_model = "text_model"

    def cut(self, image: Image, spell: Spell) -> tuple[str, list[Item]]:
        config, out = self.config, self._process(image, return_row_col_info=True)
        side = config.vision_config.image_size // config.vision_config.patch_size
        length, edge = side**2 // config.scale_factor**2, "<fake_token_around_image>"
        run, rows, columns = self.marker(spell) * length, out["rows"][0][0], out["cols"][0][0]
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{at + 1}>{run}" for at in range(columns)) + "\n"
            for row in range(rows)
        ]
        text = "".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{run}{edge}"
        tiles = out["pixel_values"][0]
        return text, [Item({"pixel_values": tile[None, None]}, length) for tile in tiles]


class SmolVlm(Idefics3):
    processor_name = "SmolVLMImageProcessorPil"


class Gemma3(Family):
    processor_name = "Gemma3ImageProcessorPil"

    @property
    def causal(self) -> bool:
        return False

    def marker(self, spell: Spell) -> str:
        return spell(self.config.boi_token_index)

    def cut(self, image: Image, spell: Spell) -> tuple[str, list[Item]]:
        config, views = self.config, self._process(image)["pixel_values"]
        run = spell(config.image_token_id) * config.mm_tokens_per_image
        text = f"\n\n{self.marker(spell)}{run}{spell(config.eoi_token_index)}\n\n"
        if crops := " ".join([text] * (len(views) - 1)):  # The words that the model was taught.
            text = f"Here is the original image {text} and here are some crops "
            text += f"to help you see better {crops}"
        return text, [Item({"pixel_values": v[None]}, config.mm_tokens_per_image) for v in views]


class Gemma4(Family):
    processor_name = "Gemma4ImageProcessorPil"

    @property
    def causal(self) -> bool:
        return bool(self.config.text_config.use_bidirectional_attention != "vision")

    @property
    def stand_in(self) -> int | None:
        """Per-layer embeddings look this token up."""
        return int(self.config.text_config.pad_token_id)

    def cut(self, image: Image, spell: Spell) -> tuple[str, list[Item]]:
        config, out = self.config, self._process(image)
        length = int(out["num_soft_tokens_per_image"][0])
        text = spell(config.boi_token_id) + self.marker(spell) * length + spell(config.eoi_token_id)
        return text, [Item({n: out[n] for n in ("pixel_values", "image_position_ids")}, length)]

    def channel_run(self, shape: tuple[int, ...]) -> int:
        return 1


class Qwen35(Family):
    processor_name = "Qwen2VLImageProcessorPil"

    def marker(self, spell: Spell) -> str:
        return self._framed(spell, 1)

    def cut(self, image: Image, spell: Spell) -> tuple[str, list[Item]]:
        out = self._process(image)
        rows, columns = (int(n) // self.processor.merge_size for n in out["image_grid_thw"][0][1:])
        inputs = {name: out[name] for name in ("pixel_values", "image_grid_thw")}
        return self._framed(spell, rows * columns), [Item(inputs, rows * columns, columns)]

    def channel_run(self, shape: tuple[int, ...]) -> int:
        return shape[-1] // 3

    def _framed(self, spell: Spell, length: int) -> str:
        config = self.config
        run = spell(config.image_token_id) * length
        return spell(config.vision_start_token_id) + run + spell(config.vision_end_token_id)


FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "smolvlm": SmolVlm,
}


def find_family(folder: Path, settings: Mapping[str, Any]) -> Family | None:
    """None unless the folder describes a tower and its image processor."""
    raw = read_json(folder / "config.json")
    family = FAMILIES.get(str(raw.get("model_type")))
    described = raw.get("vision_config") is not None and any(folder.glob("*processor_config.json"))
    return family(folder, settings) if family and described else None
