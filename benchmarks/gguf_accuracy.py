"""Compares the host and llama.cpp on a Llama's GGUF file with its weights in float32.

Usage: python benchmarks/gguf_accuracy.py FILE.gguf LLAMA_SERVER_URL [TOKENS]
"""

import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import httpx
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from hookspecs import Config
from hookspecs.testing import call_hook, load_plugin, make_request
from host.plugins.settings import Settings
from in_process import InProcess

LIBRARY = Path(sysconfig.get_path("stdlib"))
TEXTS = {"a licence": "LICENSE.txt", "code": "heapq.py", "a manual": "pydoc_data/topics.py"}
TOP = 2000
"""llama.cpp is asked for this many tokens. The rest count as one, for both servers."""


def reference(file: Path, folder: Path) -> torch.nn.Module:
    """Dequantized by the gguf package."""
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    return model


class Teacher:
    """A logits processor that keeps each row, and then makes the text's own token win."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.rows = tokens, []

    def wants(self, request: object) -> bool:
        return True

    def apply(self, request: object, tokens: list[int], row: Tensor) -> None:
        self.rows.append(row.log_softmax(-1))
        row[self.tokens[len(self.rows)]] = 1e9


def ours(engine: InProcess, tokens: list[int]) -> Tensor:
    engine.core.logits_processors = {"teacher": (teacher := Teacher(tokens))}
    engine.core.add(0, make_request(tokens[:1], max_tokens=len(tokens) - 1, temperature=0))
    while engine.core.num_active:
        engine.core.step()
        engine.core.take_outputs()
    return torch.stack(teacher.rows)


def theirs(client: httpx.Client, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """The likeliest tokens at each position, and their logprobs."""
    ids, logprobs = [], []
    for end in range(1, len(tokens)):
        body = {"prompt": tokens[:end], "n_predict": 1, "n_probs": TOP, "temperature": 0}
        body |= {"id_slot": 0, "logit_bias": [[tokens[-1], 1000]]}  # A whole character, not EOS.
        reply = client.post("/completion", json=body).raise_for_status().json()
        top = reply["completion_probabilities"][0]["top_logprobs"]
        ids.append([one["id"] for one in top])
        logprobs.append([one["logprob"] for one in top])
    return torch.tensor(ids), torch.tensor(logprobs)


def mean_kl(truth: Tensor, other: Tensor) -> float:
    """Each holds the logprobs of the same tokens."""
    p, q = (one.double().exp() for one in (truth, other))
    p, q = (torch.cat([one, 1 - one.sum(1, keepdim=True)], 1).clamp(min=1e-7) for one in (p, q))
    return float((p * (p / q).log()).sum(1).mean())


def main(file: str, url: str, count: str = "256") -> None:
    with TemporaryDirectory() as scratch, httpx.Client(base_url=url, timeout=600) as client:
        config = Config(model=file, kv_cache_tokens=4096)
        folder = call_hook(
            load_plugin("gguf"), "host_model_source", config=config, scratch=Path(scratch)
        )
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        model = reference(Path(file), folder)
        with InProcess(Settings(config, {"gguf": {}}), folder) as engine:
            for name, path in TEXTS.items():
                text = (LIBRARY / path).read_text("utf-8")[1000:9000]
                tokens = [*tokenizer.encode(text).ids[: int(count)], tokenizer.token_to_id("a")]
                truth = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
                ids, peer = theirs(client, tokens)
                own, top = ours(engine, tokens), truth.gather(1, ids)
                print(
                    f"{name}: mean KL {mean_kl(top, own.gather(1, ids)):.5f}, "
                    f"llama.cpp's {mean_kl(top, peer):.5f}; "
                    f"over the whole vocabulary {mean_kl(truth, own):.5f}",
                    flush=True,
                )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
