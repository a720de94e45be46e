"""What the GPU check times. Each is drawn from a seed, so a bundle holds none of its tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from scaledmm.gpu_check.calls import Call, draw
from scaledmm.gpu_check.matmuls import Matmuls

_HEAD_DIM = 128
_PERIOD = 131071  # a prime beyond any count of rows, so that no two rows are equal


@dataclass(frozen=True)
class Matmul:
    recipe: str
    m: int
    size: int
    fast_accum: bool = False

    def draw(self, values: str = "normal") -> Call:
        """With plain scales, as a compiled weight has."""
        call = draw(self.recipe, self.m, self.size, self.size, swizzle=0, values=values)
        return replace(call, fast_accum=self.fast_accum)

    def export(self) -> torch.export.ExportedProgram:
        return Matmuls([self.draw("zero")], constant="").export()

    def __str__(self) -> str:
        return f"{self.recipe}{', fast accumulation' * self.fast_accum}, {self.m} x {self.size} x {self.size}"


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    tokens: int
    causal: bool

    def draw(self) -> tuple[Tensor, ...]:
        """The queries are large, so that each attends to few keys, and a wrong key shows."""
        random, sizes = torch.Generator().manual_seed(0), ((self.heads, 3), (self.kv_heads, 1), (self.kv_heads, 1))
        return tuple((torch.randn(1, n, self.tokens, _HEAD_DIM, generator=random) * by).bfloat16() for n, by in sizes)

    def run(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grouped = query.shape[1] != key.shape[1]
        return scaled_dot_product_attention(query, key, value, is_causal=self.causal, enable_gqa=grouped)

    def export(self) -> torch.export.ExportedProgram:
        run = self.run

        class Attending(torch.nn.Module):
            def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                return run(query, key, value)

        return torch.export.export(Attending(), self.draw())

    def __str__(self) -> str:
        return f"{'causal ' * self.causal}attention, {self.heads} heads of {_HEAD_DIM}, {self.tokens} tokens"


@dataclass(frozen=True)
class Llama:
    """A bfloat16 checkpoint with random weights, and a tied head."""

    name: str
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int

    def linears(self) -> list[tuple[int, int]]:
        """The N and K of each matmul of a token, with those that share their input as one."""
        qkv = self.width // self.heads * (self.heads + 2 * self.kv_heads)
        layer = [(qkv, self.width), (self.width, self.width), (2 * self.inner, self.width), (self.width, self.inner)]
        return [*layer * self.layers, (self.vocabulary, self.width)]

    def __str__(self) -> str:
        return f"a checkpoint {self.name}"


def random_matrix(rows: int, columns: int, number: int = 0) -> Tensor:
    """All are cut from one repeating sequence, so gigabytes of them are quick to make, and fit a bundle."""
    values = (torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * columns**-0.5).bfloat16()
    return values.roll(number * 7919).repeat(rows * columns // _PERIOD + 1)[: rows * columns].view(rows, columns)


SMALL_LLAMA = Llama("of two small layers", 2, 128, 256, 2, 1, 512)
LLAMA_1B = Llama("shaped like Llama 3.2 1B", 16, 2048, 8192, 32, 8, 128256)
