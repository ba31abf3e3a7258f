"""Times images in chat: four clients against transformers' `generate`, and a second question.

transformers runs in float32, which is its fastest on a CPU without bfloat16 products, and gets the
four requests as one batch. The sides take turns. Every picture is new, so no cache helps the first
question.
"""

import argparse
import base64
import io
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from hookspecs.testing import Server

CLIENTS, QUESTION = 4, "Describe this picture in detail."


def ask(server: Server, tokens: int, picture: Image.Image, question: str = QUESTION) -> int:
    """Returns the prompt's length."""
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens}
    body |= {"temperature": 0, "ignore_eos": True}
    reply = server.http.post("/v1/chat/completions", json=body, timeout=None).raise_for_status()
    return int(reply.json()["usage"]["prompt_tokens"])


@torch.inference_mode()
def generate(model: Any, processor: Any, tokens: int, pictures: Sequence[Image.Image]) -> int:
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    images = [[picture] for picture in pictures]
    inputs = processor(text=[text] * len(images), images=images, return_tensors="pt")
    model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    return int(inputs["input_ids"].shape[1])


def timed(work: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    began, result = time.perf_counter(), work(*arguments)
    return time.perf_counter() - began, result


def report(what: str, slow: Sequence[float], fast: Sequence[float]) -> None:
    ratios = [one / other for one, other in zip(slow, fast, strict=True)]
    print(
        f"{what}: {statistics.median(slow):.2f} s against {statistics.median(fast):.2f} s, "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--longest-edge", type=int, default=2048, help="Pictures are scaled to it.")
    parser.add_argument("--tokens", type=int, default=128, help="In each reply.")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def new_picture() -> Image.Image:
        return Image.frombytes("RGB", (16, 12), os.urandom(16 * 12 * 3)).resize((640, 480))

    def together(pictures: Sequence[Image.Image]) -> list[int]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return [*pool.map(partial(ask, server, args.tokens), pictures)]

    size = {"size": {"longest_edge": args.longest_edge}}
    processor = AutoProcessor.from_pretrained(args.model, **size)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    flags = "--plugins=vision", "--mm-processor-kwargs", json.dumps(size)
    rounds = []
    with Server(args.model, *flags) as server:
        generate(model, processor, 2, [new_picture().resize((640, 8))])
        for _ in range(args.rounds):
            pictures = [new_picture() for _ in range(CLIENTS + 1)]
            first, _ = timed(ask, server, 1, pictures[-1])
            second, _ = timed(ask, server, 1, pictures.pop(), "Which colours does it have?")
            theirs, length = timed(generate, model, processor, args.tokens, pictures)
            ours, lengths = timed(together, pictures)
            assert lengths == [length] * CLIENTS, (lengths, length)
            rounds.append((theirs, ours, first, second))
    print(f"Prompts of {length} tokens, and replies of {args.tokens}")
    columns = [*zip(*rounds, strict=True)]
    report("Four requests, transformers against hookhost", *columns[:2])
    report("The first token, a first question against a second", *columns[2:])


if __name__ == "__main__":
    main()
