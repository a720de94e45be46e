"""An encoder-decoder as two modules over one model and its caches. Each runs transformers' own forward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from scaledmm.checkpoints.models.layers import caches, cross_attention
from scaledmm.checkpoints.models.layers.cross_attention import AttentionCache, Call
from scaledmm.checkpoints.models.whole import Holder
from scaledmm.ops.cached_attention import SPARE_BIASES


def give_caches(model: Any, source: int, context: int, rows: int | None) -> int:
    """Changes the model for `Encode` and `Decode`, and gives the rows of its caches."""
    model.call, decoder = Call(), model.get_decoder()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = cross_attention.NAME
    attentions: list[Any] = [module for module in decoder.modules() if hasattr(module, "is_causal")]
    for module in attentions:
        module.kv_cache = AttentionCache(model.call, None if module.is_causal else source)
        if getattr(module, "has_relative_attention_bias", False):
            biases = module.compute_bias(1, context, past_seen_tokens=context - 1)[0, :, 0].float()
            module.register_buffer("biases", F.pad(biases, (0, SPARE_BIASES)).contiguous())
            module.compute_bias = functools.partial(lambda owner, *_, **__: owner.biases, module)
    if hasattr(decoder, "embed_positions"):
        decoder.embed_positions = _Positions(_table_of_positions(model, context), model.call)
    _logits(model, torch.zeros(1, dtype=torch.int64))
    rows, _ = caches.capacity([module.kv_cache for module in attentions], context, rows, context)
    for module in attentions:
        for name, tensor in module.kv_cache.state(rows, context).items():
            module.kv_cache.register_buffer(name, tensor.load())
    return rows


class _Positions(nn.Module):
    def __init__(self, table: Tensor, call: Call) -> None:
        super().__init__()
        self.table, self.call = nn.Buffer(table), call

    def forward(self, *_: object, **__: object) -> Tensor:
        return self.table[:1] if self.call.positions is None else F.embedding(self.call.positions, self.table)


class _CapturedError(Exception):
    """It ends a forward once the wanted part has run."""


def _table_of_positions(model: Any, context: int) -> Tensor:
    """Each family calls its table in its own way, with its own offset, so the decoder is asked. Padding has none."""

    def capture(_: object, __: object, result: Tensor) -> None:
        raise _CapturedError(result)

    ids = torch.full((context,), int(model.config.pad_token_id == 0))
    try:
        with model.get_decoder().embed_positions.register_forward_hook(capture):
            _logits(model, ids)
    except _CapturedError as captured:
        table: Tensor = captured.args[0].reshape(context, -1).clone()
    return table


def _logits(model: Any, ids: Tensor) -> Tensor:
    """The keys and values that cross-attention makes of this stand-in are never read."""
    source = BaseModelOutput(torch.zeros(1, 1, model.config.hidden_size, dtype=model.dtype))
    logits: Tensor = model(encoder_outputs=source, decoder_input_ids=ids.unsqueeze(0), use_cache=False).logits
    return logits.squeeze(0).float()


@contextlib.contextmanager
def _calling(model: Any, *places: Tensor) -> Iterator[None]:
    vars(model.call).update(vars(Call(*places)))
    try:
        yield
    finally:
        vars(model.call).update(vars(Call()))


class Encode(Holder):
    def forward(self, source: Tensor, sequence: Tensor) -> Tensor:
        """Fills one row of the caches from token ids [tokens], or from features. The result only keeps that alive."""
        model = self.whole
        source = source.to(model.dtype) if source.is_floating_point() else source
        states, kept = model.get_encoder()(source.unsqueeze(0))[0], []
        with _calling(model, torch.arange(states.shape[1]), sequence.expand(states.shape[1]).contiguous()):
            for module in model.get_decoder().modules():
                if getattr(getattr(module, "kv_cache", None), "source", None):
                    module(states[:, :1], key_value_states=states)
                    kept.append(model.call.result[0, :1])
        return torch.cat(kept).float()


class Decode(Holder):
    def forward(
        self, input_ids: Tensor, positions: Tensor, sequences: Tensor, wanted: Tensor, source_ends: Tensor
    ) -> Tensor:
        """As a causal model's `Step`. Each token also has the last position of its source."""
        model = self.whole
        head = model.get_output_embeddings()
        choose = head.register_forward_pre_hook(lambda _, given: given[0].index_select(-2, wanted))
        with choose, _calling(model, positions, sequences, source_ends):
            return _logits(model, input_ids)


class Both(Holder):
    """One function, for the commands that compare it with eager: it encodes, and then decodes the first tokens."""

    def __init__(self, model: Any, source_length: int) -> None:
        super().__init__(model)
        self.source_length = source_length

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> tuple[Tensor, Tensor]:
        rows, positions = torch.zeros_like(decoder_input_ids), torch.arange(len(decoder_input_ids))
        kept = Encode.forward(self, source, rows[:1])  # type: ignore[arg-type]
        ends = rows + (self.source_length - 1)
        return Decode.forward(self, decoder_input_ids, positions, rows, positions, ends), kept  # type: ignore[arg-type]
