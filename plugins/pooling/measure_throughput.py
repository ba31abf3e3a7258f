"""Texts a second: hookhost over HTTP, against sentence-transformers and ONNX Runtime in process.

The peers take batches of 32, sorted by length. The sides take turns, so that timing noise affects
each equally. ONNX Runtime needs `pip install onnxruntime`.
"""

import argparse
import random
import re
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from openai import OpenAI
from sentence_transformers import SentenceTransformer

from hookspecs.testing import Server

PEER, PEER_BATCH = "sentence-transformers", 32


def mixed_texts(count, seed=0):
    """Runs of 5 to 200 words from Python's manual, with as many of 5 to 10 as of 100 to 200."""
    words, rng = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())), random.Random(seed)
    starts = [rng.randrange(len(words) - 200) for _ in range(count)]
    return [" ".join(words[at : at + int(5 * 40 ** rng.random())]) for at in starts]


def over_http(server, per_request, texts):
    client, vectors = OpenAI(base_url=f"{server.url}/v1", api_key="none"), []
    for at in range(0, len(texts), per_request):
        reply = client.embeddings.create(
            model="", input=texts[at : at + per_request], extra_body={"truncate_prompt_tokens": -1}
        )
        vectors += [one.embedding for one in reply.data]
    return np.array(vectors)


def onnx_runtime(repo, tokenizer):
    """For a model with mean pooling."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(repo, "onnx/model.onnx"), options)

    def encode(texts):
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for at in range(0, len(texts), PEER_BATCH):
            batch = [texts[index] for index in order[at : at + PEER_BATCH]]
            inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="np")
            hidden = session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})
            vectors += [*(hidden[0] * inputs["attention_mask"][..., None].astype("f")).sum(1)]
        return np.array(vectors)[order.argsort()]

    return encode


def lowest_cosine(ours, theirs):
    ours, theirs = (one / np.linalg.norm(one, axis=1, keepdims=True) for one in (ours, theirs))
    return (ours * theirs).sum(1).min()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--onnx", metavar="REPO", help="Its export, such as Xenova/all-MiniLM-L6-v2."
    )
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--per-request", type=int, nargs="+", default=[1000], metavar="TEXTS")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--int8", action="store_true", help="Add a server with int8 weights.")
    arguments = parser.parse_args()

    texts, peer = mixed_texts(arguments.texts), SentenceTransformer(arguments.model, device="cpu")
    tokens = sum(map(len, peer.tokenizer(texts, truncation=True)["input_ids"]))
    print(f"{len(texts)} texts of {tokens} tokens, on {torch.get_num_threads()} threads")
    sides = {PEER: partial(peer.encode, batch_size=PEER_BATCH)}
    if arguments.onnx:
        sides["ONNX Runtime"] = onnx_runtime(arguments.onnx, peer.tokenizer)
    with ExitStack() as stack:
        server = stack.enter_context(Server(arguments.model))
        for size in arguments.per_request:
            sides[f"hookhost, {size} a request"] = partial(over_http, server, size)
        if arguments.int8:
            server = stack.enter_context(Server(arguments.model, "--quantization=int8"))
            sides["hookhost, int8"] = partial(over_http, server, arguments.per_request[0])
        for encode in sides.values():
            encode(texts[:PEER_BATCH])
        seconds, vectors = {name: [] for name in sides}, {}
        for _ in range(arguments.rounds):
            for name, encode in sides.items():
                began = time.perf_counter()
                vectors[name] = encode(texts)
                seconds[name].append(time.perf_counter() - began)
    for name, own in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds[PEER], own, strict=True)]
        print(
            f"{name:28} {len(texts) / statistics.median(own):6.1f} texts/s, "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"lowest cosine {lowest_cosine(vectors[name], vectors[PEER]):.7f}"
        )


if __name__ == "__main__":
    main()
