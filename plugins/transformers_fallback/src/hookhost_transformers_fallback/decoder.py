"""A transformers model that runs packed batches over the paged cache."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hookhost_transformers_fallback.attention import IMPLEMENTATION, Call, Dispatch
from hookhost_transformers_fallback.network import (
    Unsupported,
    make_network,
    place_weights,
    refusing,
)
from hookspecs.models import Builder, StateGroup
from hookspecs.ops import AttentionLayer, PagedBatch

TRIAL_TOKENS, TRIAL_CUT = 12, 7
TRIAL_TOLERANCE = 0.002


class Decoder:
    """Its layers and state groups are known once it has been loaded, and has passed a trial."""

    def __init__(self, raw: Mapping[str, Any], tied: bool, build: Builder) -> None:
        self.state_groups: list[StateGroup] = []
        self._model_type = raw["model_type"]
        self._ops, self._dtype = build.ops, build.dtype
        self._layers: list[tuple[int, AttentionLayer]] = []  # Each with its state group.
        with refusing(self._model_type):
            self._network = make_network(raw)
            self._dispatch = Dispatch(self._network)
            self._body = self._network.get_decoder()
            self._run_body = self._body.forward
            place_weights(self._network, tied, build)
        build.when_loaded(self._prepare)

    def forward(
        self, token_ids: Tensor, state: Sequence[PagedBatch], every_row: bool = True
    ) -> Tensor:
        layers = iter(self._layers)

        def paged(_: Call, qkv: Tensor) -> Tensor:
            group, layer = next(layers)
            return self._ops.attention(qkv, layer, state[group]).float()

        positions = state[0].positions(torch.arange(len(token_ids), device=token_ids.device))
        hidden: Tensor = self._run(token_ids, positions, paged).last_hidden_state[0]
        return hidden.contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        """Models scale or cap logits as they like, so run the whole, with its body answering."""
        self._body.forward = lambda *_, **__: self._output_type(last_hidden_state=hidden[None])
        ids = hidden.new_zeros(1, len(hidden), dtype=torch.int64)
        logits: Tensor = self._network(input_ids=ids, use_cache=False).logits[0]
        return logits.contiguous()

    def final_hidden(self, hidden: Tensor) -> Tensor:
        return hidden

    def _run(self, ids: Tensor, positions: Tensor, each: Callable[[Call, Tensor], Tensor]) -> Any:
        ids, positions = ids.to(self._ops.device), positions.to(self._ops.device)
        self._dispatch.attend = each
        ids = ids[None].long()
        # Without a mask, transformers would read the positions on the host, to find the sequences.
        mask = torch.ones_like(ids, dtype=torch.bool)
        return self._run_body(
            input_ids=ids, position_ids=positions[None], attention_mask=mask, use_cache=False
        )

    @torch.inference_mode()
    def _prepare(self) -> None:
        with refusing(self._model_type), self._ops.unrounded():
            seeded = torch.Generator().manual_seed(0)
            vocab_size = self._network.config.vocab_size
            prompts = torch.randint(vocab_size, (2, TRIAL_TOKENS), generator=seeded)
            prompts = prompts.to(self._ops.device)
            expected = self._network(input_ids=prompts, use_cache=False).logits.log_softmax(-1)
            self._network.set_attn_implementation(IMPLEMENTATION)
            shapes = self._find_layers()
            self._try(prompts, expected, shapes)
        for (kv_heads, dim), layers in shapes.items():
            block = self._ops.kv_block(layers, kv_heads, dim, self._dtype)
            self.state_groups.append(StateGroup(f"attention_{kv_heads}x{dim}", "attention", block))

    def _find_layers(self) -> Counter[tuple[int, int]]:
        """Layers with KV heads of one number and size share a group. Returns how many do."""
        shapes: Counter[tuple[int, int]] = Counter()

        def note(call: Call, qkv: Tensor) -> Tensor:
            shape = call.kv_heads, call.head_dim
            layer = AttentionLayer(
                shapes[shape], call.heads, call.head_dim, None, call.window, scale=call.scale
            )
            shapes[shape] += 1
            self._layers.append((list(shapes).index(shape), layer))
            return qkv.new_zeros(len(qkv), call.heads * call.head_dim)

        self._output_type = type(self._run(torch.arange(1), torch.arange(1), note))
        if not shapes:
            raise Unsupported("its attention cannot be replaced")
        return shapes

    def _try(self, prompts: Tensor, expected: Tensor, shapes: Counter[tuple[int, int]]) -> None:
        """Run both prompts in one batch, in two chunks each.

        Whatever mixes tokens outside attention, or ignores their positions, then goes wrong.
        """
        blocks = [self._ops.kv_block(n, *shape, torch.float32) for shape, n in shapes.items()]
        caches = [expected.new_zeros(2, *block.shape) for block in blocks]
        block_ids = torch.arange(2, dtype=torch.int32, device=expected.device)
        for start, end in (0, TRIAL_CUT), (TRIAL_CUT, TRIAL_TOKENS):
            rows = end - start
            chunks = block_ids.new_tensor([[0, rows, start, 0], [rows, rows, start, 1]])
            state = [PagedBatch(cache, chunks, block_ids) for cache in caches]
            found = self.logits(self.forward(prompts[:, start:end].flatten(), state))
            error = (found.log_softmax(-1) - expected[:, start:end].flatten(0, 1)).abs().max()
            if not error < TRIAL_TOLERANCE:
                raise Unsupported(f"in a trial, batching changed a logprob by {error:.2g}")
