"""The modules that `scaledmm.quantize` puts in the place of a user's. Their owner may treat them as the originals."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from scaledmm.formats.formats import Format
from scaledmm.formats.rules import RULES
from scaledmm.importer.custom_ops.checkpoints import linear
from scaledmm.quantisation import convolutions
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.weights import row_steps

_NV_WITHOUT_GLOBAL_SCALE = "torchao.nvfp4_one_level"


class _Quantised(torch.nn.Module):
    """`tensors` are named as those of a `layers.Linear`."""

    def __init__(self, format: Format, tensors: Mapping[str, Tensor], like: Tensor) -> None:
        super().__init__()
        self.stored = Embedding(format, torch.float32)
        for name, tensor in tensors.items():
            delattr(self.stored, name)
            self.stored.register_buffer(name, tensor)
        self.register_buffer("like", like.new_empty(0), persistent=False)  # follows `to`, as the original's weight did

    @property
    def weight(self) -> Tensor:
        """Dequantised, for a model that reads it or asks for its dtype, as T5 does."""
        return self._rows(torch.arange(len(self.stored.weight), device=self.stored.weight.device))

    def _rows(self, ids: Tensor) -> Tensor:
        return self.stored.forward(ids).to(self.get_buffer("like").dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` and `half` move the quantised tensors, and must not convert them."""
        super()._apply(fn, recurse=False)
        self.stored._apply(lambda tensor: fn(tensor.view(torch.uint8)).view(tensor.dtype))
        return self


class QuantisedEmbedding(_Quantised):
    def __init__(self, format: Format, tensors: Mapping[str, Tensor], original: torch.nn.Embedding) -> None:
        super().__init__(format, tensors, original.weight)
        self.num_embeddings, self.embedding_dim = original.weight.shape
        self.padding_idx = original.padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return self._rows(input)


class _Product(_Quantised):
    """Each row of the input is quantised by itself, so no result depends on the rest of its batch."""

    bias: Tensor | None

    def __init__(self, format: Format, rule: str | None, tensors: Mapping[str, Tensor], original: Any) -> None:
        super().__init__(format, tensors, original.weight)
        self.format, self.rule = format, rule
        self.register_buffer("bias", None if original.bias is None else original.bias.detach().clone())

    def forward(self, input: Tensor) -> Tensor:
        x = input[None] if input.ndim == 1 else input.flatten(0, -2)
        if self.rule is not None and RULES[self.rule].calibrated:
            steps = row_steps(x)
            result = self._product(x.float() / steps, None, _NV_WITHOUT_GLOBAL_SCALE) * steps
            result = (result if self.bias is None else result + self.bias).to(x.dtype)
        else:
            result = self._product(x, self.bias, self.rule)
        return result[0] if input.ndim == 1 else result.unflatten(0, input.shape[:-1])

    def _product(self, x: Tensor, bias: Any, rule: str | None) -> Tensor:
        stored, scale = self.stored, self.format.scale
        weight = stored.weight, stored.scales, stored.global_scale
        return linear(x, *weight, bias, scale.block_rows, scale.block_k, rule, self.format.named_element)


class QuantisedLinear(_Product):
    def __init__(self, format: Format, rule: str | None, tensors: Mapping[str, Tensor], original: Any) -> None:
        super().__init__(format, rule, tensors, original)
        self.is_transposed = is_conv1d(original)
        self.out_features, self.in_features = original.weight.shape[:: -1 if self.is_transposed else 1]

    @property
    def weight(self) -> Tensor:
        return super().weight.T if self.is_transposed else super().weight


class QuantisedConvolution(_Product):
    def __init__(self, format: Format, rule: str | None, tensors: Mapping[str, Tensor], original: Any) -> None:
        super().__init__(format, rule, tensors, original)
        vars(self).update({name: getattr(original, name) for name in convolutions.SETTINGS})

    @property
    def weight(self) -> Tensor:
        return convolutions.as_filters(super().weight, self)

    def forward(self, input: Tensor) -> Tensor:
        return convolutions.convolved(self, super().forward, input)


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf") and hasattr(module, "nx")
