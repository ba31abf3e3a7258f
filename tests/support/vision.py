"""Tiny checkpoints with vision towers, pictures for them, and what transformers makes of both."""

import base64
import io
import json
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from hookspecs.testing import tiny
from support.released import build_released

IMAGE, BEGIN, END = 259, 260, 261
GRID = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TOKENS = ["<image>", "<begin>", "<end>", "<fake_token_around_image>", "<global-img>", *GRID]
TEXT = tiny.SHAPE | {"vocab_size": 272, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
SIGLIP = TOWER | {"num_attention_heads": 2, "image_size": 48}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5], "do_normalize": True}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'image' %}MARKER{% else %}"
    "{{ p.text | trim }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _family(processor, marker, settings, **raw):
    return SimpleNamespace(processor=processor, marker=marker, settings=COLOURS | settings, raw=raw)


def _smol(kind, processor):
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
    parts = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP}
    return _family(
        processor, "<image>", sizes, model_type=kind, scale_factor=2, image_token_id=IMAGE, **parts
    )


def _gemma4(attention):
    text = {"vocab_size_per_layer_input": 272, "use_bidirectional_attention": attention}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    return _family(
        "Gemma4", "<image>", {"patch_size": 4, "max_soft_tokens": 70},
        model_type="gemma4", image_token_id=IMAGE, boi_token_id=BEGIN, eoi_token_id=END,
        text_config=TEXT | tiny.GEMMA4 | text,
        vision_config=TOWER | heads | {"use_clipped_linears": True, "position_embedding_size": 256},
    )  # fmt: skip


def _qwen(kind):
    sizes = {"out_hidden_size": 64, "num_position_embeddings": 64}
    return _family(
        "Qwen2VL", "<begin><image><end>",
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
        model_type=kind, image_token_id=IMAGE, vision_start_token_id=BEGIN, vision_end_token_id=END,
        text_config=TEXT | tiny.FAMILIES[kind],
        vision_config=TOWER | {"depth": 2, "num_heads": 2} | sizes,
    )  # fmt: skip


FAMILIES = {
    "idefics3": _smol("idefics3", "Idefics3"),
    "gemma3": _family(
        "Gemma3", "<begin>", {"size": {"height": 48, "width": 48}},
        model_type="gemma3", mm_tokens_per_image=36, image_token_index=IMAGE,
        boi_token_index=BEGIN, eoi_token_index=END, text_config=TEXT | tiny.FAMILIES["gemma3"],
        vision_config=SIGLIP | {"vision_use_head": False},
    ),
    "gemma4": _gemma4("vision"),
    "qwen3_5": _qwen("qwen3_5"),
    "gemma4_causal": _gemma4(None),
    "qwen3_5_moe": _qwen("qwen3_5_moe"),
    "smolvlm": _smol("smolvlm", "SmolVLM"),
}  # fmt: skip


class Tiny:
    """It writes the checkpoint of one of `FAMILIES`."""

    def __init__(self, name, folder):
        family, self.folder = FAMILIES[name], folder
        self.model = build_released(family.raw | {"tie_word_embeddings": False}, folder)
        self.tokenizer = tiny._byte_tokenizer()
        self.tokenizer.add_tokens(TOKENS, special_tokens=True)
        self.tokenizer.chat_template = TEMPLATE.replace("MARKER", family.marker)
        self.tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(family.settings))
        self._images = getattr(transformers, f"{family.processor}ImageProcessorPil")(
            **family.settings
        )
        self._kind = family.processor

    def inputs(self, messages, pictures):
        """transformers' whole processors need torchvision, so this borrows their one method."""
        own = SimpleNamespace(
            image_processor=self._images, image_token="<image>", boi_token="<begin>",
            eoi_token="<end>", fake_image_token=TOKENS[3], global_image_tag=TOKENS[4],
            image_seq_len=36, full_image_sequence=f"\n\n<begin>{'<image>' * 36}<end>\n\n",
        )  # fmt: skip
        tiled = self._kind in ("Idefics3", "SmolVLM")
        more = {"return_row_col_info": True} if tiled else {}
        out = dict(self._images([pictures], return_tensors="pt", **more))
        kind = "Idefics3" if tiled else self._kind.replace("Qwen2", "Qwen3")
        expand = partial(getattr(transformers, f"{kind}Processor").replace_image_token, own, out)
        texts = iter([expand(number) for number in range(len(pictures))])
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        text = re.sub("<begin>" if kind == "Gemma3" else "<image>", lambda _: next(texts), text)
        unread = "rows", "cols", "num_crops", "num_soft_tokens_per_image"
        return self.tokenizer.encode(text), {n: v for n, v in out.items() if n not in unread}

    @torch.inference_mode()
    def logprobs(self, tokens, pixels):
        ids = torch.tensor([tokens])
        name = {
            "Gemma3": "token_type_ids",
            "Gemma4": "mm_token_type_ids",
            "Qwen2VL": "mm_token_type_ids",
        }
        types = {name[self._kind]: (ids == IMAGE).long()} if self._kind in name else {}
        return self.model(input_ids=ids, **pixels, **types).logits[0].log_softmax(-1)


def noise(seed, width=80, height=40):
    values = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(values).resize((width, height))


def sign(text, colour, size=(640, 160)):
    picture = Image.new("RGB", size, colour)
    font = ImageFont.load_default(size[1] // 2)
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), text, "white", font, "mm")
    return picture


def saved(picture, format="PNG", **settings):
    picture.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def data_url(picture):
    file = picture if isinstance(picture, bytes) else saved(picture)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def user(*parts):
    """A chat message of texts, pictures, files and ready parts."""
    return {"role": "user", "content": [*map(_part, parts)]}


def _part(one):
    if isinstance(one, str):
        return {"type": "text", "text": one}
    return (
        one if isinstance(one, dict) else {"type": "image_url", "image_url": {"url": data_url(one)}}
    )


def for_transformers(messages):
    """The messages as its chat templates take them, and their pictures."""
    pictures = []

    def convert(part):
        if part["type"] == "text":
            return part
        file = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        pictures.append(Image.open(io.BytesIO(file)).convert("RGB"))
        return {"type": "image"}

    def content(given):
        return given if isinstance(given, str) else [*map(convert, given)]

    return [one | {"content": content(one["content"])} for one in messages], pictures
