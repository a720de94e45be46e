"""Modules that call the cached ops, and their inputs."""

import torch
from torch.export import Dim

from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.custom_ops.cached import attend, causal_convolution, delta_rule, index_scores, recall
from scaledmm.importer.custom_ops.encoder_decoders import attend_with_biases, cross_attend, store_source
from scaledmm.importer.exporting import export
from scaledmm.ops.cached import slots_for
from scaledmm.ops.cached_attention import SPARE_BIASES
from scaledmm.ops.sparse import entry_slots

ROWS, CONTEXT, WIDTH = 3, 1400, 144


class Attention(torch.nn.Module):
    def __init__(self, heads, kv_heads, dims, window=CONTEXT, dtype=torch.float32, cache=None, softcap=None, **has):
        super().__init__()
        self.widths, self.dtype = (heads * dims[0], kv_heads * dims[0], kv_heads * dims[1]), dtype
        self.numbers = CONTEXT, window, 0.3, softcap
        shapes = [(ROWS, slots_for(CONTEXT, window), kv_heads, dim) for dim in dims]
        self.keys, self.values = (torch.nn.Buffer(torch.full(shape, torch.nan).to(cache or dtype)) for shape in shapes)
        angles = (6 * torch.rand(CONTEXT, dims[0] // 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos().to(dtype) if "rotation" in has else None)
        self.register_buffer("sin", angles.sin().to(dtype) if "rotation" in has else None)
        self.register_buffer("sinks", 3 * torch.randn(heads) if "sinks" in has else None)
        self.register_buffer("scales", torch.tensor([0.005, 0.03]) if cache else None)  # the largest keys saturate

    def forward(self, x, *places):
        heads = (x[i, :, :width].to(self.dtype) for i, width in enumerate(self.widths))
        extras = self.cos, self.sin, self.sinks, self.scales
        return attend(*heads, *places, self.keys, self.values, *extras, *self.numbers).float()


class OfAnEncoderDecoder(torch.nn.Module):
    """Attention with biases, or else cross-attention in which each token reads half of what has been stored."""

    def __init__(self, dim, biased, dtype=torch.float32):
        super().__init__()
        self.dim, self.dtype = dim, dtype
        self.keys, self.values = (
            torch.nn.Buffer(torch.full((ROWS, CONTEXT, 3, dim), torch.nan, dtype=dtype)) for _ in "kv"
        )
        self.register_buffer("biases", torch.randn(3, CONTEXT + SPARE_BIASES) if biased else None)

    def forward(self, x, positions, sequences):
        (q, k, v), caches = (x[i, :, : 3 * self.dim].to(self.dtype) for i in range(3)), (self.keys, self.values)
        if self.biases is not None:
            return attend_with_biases(q, k, v, positions, sequences, *caches, self.biases, 0.3).float()
        kept = store_source(k, v, positions, sequences, *caches)
        return cross_attend(q, positions // 2, sequences, *caches, 0.3).float() + (kept - k)


class Convolution(torch.nn.Module):
    def __init__(self, channels, window):
        super().__init__()
        self.weight = torch.nn.Buffer(torch.randn(window, channels))
        self.history = torch.nn.Buffer(torch.full((ROWS, slots_for(CONTEXT, window), channels), torch.nan))

    def forward(self, x, *places):
        return causal_convolution(x[0, :, : self.weight.shape[1]], self.weight, *places, self.history, CONTEXT)


class DeltaRule(torch.nn.Module):
    def __init__(self, corrects=True):
        super().__init__()
        self.corrects = corrects
        self.matrices = torch.nn.Buffer(torch.full((ROWS, 4, 10, 24), torch.nan))

    def forward(self, x, *places):
        query, key = (0.25 * x[i, :, :20].unflatten(1, (2, 10)) for i in range(2))
        gates = (x[i, :, -4:].abs().clamp(max=1.0) for i in range(2))
        value = x[2, :, :96].unflatten(1, (4, 24))
        return delta_rule(query, key, value, *gates, *places, self.matrices, CONTEXT, self.corrects)


class Recall(torch.nn.Module):
    """It wants its first entry, its latest, and others that may be negative, too old or yet to come."""

    def __init__(self, width, window=CONTEXT, stride=1, cache=torch.float32):
        super().__init__()
        self.numbers, shape = (CONTEXT, window, stride), (ROWS, entry_slots(CONTEXT, window, stride), 2, width)
        self.entries = torch.nn.Buffer(torch.full(shape, torch.nan).to(cache))

    def forward(self, x, positions, sequences):
        latest = (positions[:, None, None] + 1) // self.numbers[2] - 1
        wanted = latest * (torch.arange(9) > 0) + (x[1, :, :18].unflatten(1, (2, 9)) * torch.arange(-1, 8) * 2).long()
        entry = x[0, :, : self.entries[0, 0].numel()].unflatten(1, (2, -1))
        return recall(entry, wanted, positions, sequences, self.entries, *self.numbers) + 1


class IndexScores(torch.nn.Module):
    def __init__(self, groups, heads, width, stride=1, cache=torch.float32):
        super().__init__()
        self.shape, self.stride = (groups, heads, width), stride
        shape = ROWS, entry_slots(CONTEXT, CONTEXT, stride), width
        self.entries = torch.nn.Buffer(torch.full(shape, torch.nan).to(cache))

    def forward(self, x, *places):
        groups, heads, width = self.shape
        query = x[1, :, : groups * heads * width].unflatten(1, self.shape)
        weights = x[2, :, : groups * heads].unflatten(1, (groups, heads))
        return index_scores(x[0, :, :width], query, weights, *places, self.entries, CONTEXT, self.stride).clamp(min=-50)


class Together(torch.nn.ModuleList):
    def forward(self, x, positions, sequences):
        return [layer(x, positions, sequences) for layer in self]


def compiled(module, kernels, target="cpu"):
    tokens, inputs = (
        Dim("tokens", min=1),
        (torch.randn(3, 5, WIDTH), torch.arange(5), torch.zeros(5, dtype=torch.int64)),
    )
    trace = export.trace(export.export(module, inputs, None, ({1: tokens}, {0: tokens}, {0: tokens})), functional=True)
    return pipeline.compile_executable(trace, Options(targets.resolve(target), kernels), 2)


def inputs_of(ranges):
    """From the start and the stop of each sequence's tokens."""
    positions = torch.cat([torch.arange(*span) for span in ranges.values()])
    sequences = torch.cat([torch.full((stop - start,), row) for row, (start, stop) in ranges.items()])
    return torch.randn(3, len(positions), WIDTH), positions, sequences
