"""Attention on GPUs against eager's, on tensors and on a cache."""

import pytest
import torch
import torch.nn.functional as F
from support import cached_ops
from support.cached_ops import Attention, Together
from support.checkpoints import error
from support.gpu import simulation
from support.gpu.builds import build
from torch.export import Dim

from scaledmm import runtime
from scaledmm.comparison import tolerances

BF16, F16 = torch.bfloat16, torch.float16
KERNEL = "running softmax by Triton"
TMA = "cuda:sm_90", "cuda:sm_100", "cuda:sm_120"


class Attentions(torch.nn.Module):
    def forward(self, q, k, keep):
        """[batch, tokens, heads, 24], with half as many heads of keys."""
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        attend = F.scaled_dot_product_attention
        added = torch.where(keep[0, 0], k[0, 0, :, 0], -1e30)
        return (
            attend(q.to(BF16), k.to(BF16), k.to(BF16).cos(), keep, enable_gqa=True).transpose(1, 2).float(),
            attend(q.to(BF16), k[:1, :1].to(BF16), k[:1, :1, :, :10].to(BF16), is_causal=True).float(),
            attend(q[0, :2], k[0], k[0], added, scale=0.5),
        )


def attention_inputs(batch, queries, keys):
    random = torch.Generator().manual_seed(keys)
    keep = torch.rand(batch, 1, queries, keys, generator=random) < 0.7
    keep[-1, 0, 1] = False  # a query that sees nothing
    return torch.randn(batch, queries, 4, 24, generator=random), torch.randn(batch, keys, 2, 24, generator=random), keep


@pytest.mark.parametrize(
    "target", ["cuda:sm_80", "cuda:sm_90", "cuda:sm_100", "rocm:gfx942", "rocm:gfx1100", "rocm:gfx1201"]
)
@pytest.mark.always("sm_90", "gfx942")
def test_masks_grouped_heads_and_dynamic_sizes(target, tmp_path):
    calls, (b, q, k) = [attention_inputs(2, 5, 3), attention_inputs(2, 67, 70)], [Dim.DYNAMIC] * 3
    sizes = {0: b, 1: q}, {0: b, 1: k}, {0: b, 2: q, 3: k}
    made = build(tmp_path, torch.export.export(Attentions(), calls[1], dynamic_shapes=sizes), target)
    # The second has values of 20 bytes, and the third is float32.
    assert made.labels() == [KERNEL + " with TMA" * (target in TMA), KERNEL, KERNEL] and made.spilled_bytes() == 0
    for inputs, results in zip(calls, simulation.run(made.folder, calls, target).results, strict=True):
        for got, wanted, dtype in zip(results, Attentions()(*inputs), (BF16, BF16, torch.float32), strict=True):
            assert tolerances.elementwise(torch.tensor(got).to(dtype), wanted.to(dtype)).max() <= 1
    made.assert_assembles_well()


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950", "rocm:gfx1201"])
@pytest.mark.always("sm_90")
def test_the_cache_is_read_in_splits_and_in_tiles_that_mix_sequences(target, tmp_path):
    torch.manual_seed(0)
    module = Together(
        [
            Attention(6, 2, (24, 24), dtype=BF16, rotation=True),
            Attention(2, 1, (20, 36), window=30, softcap=1.5, sinks=True),
            Attention(4, 1, (32, 32), window=2, dtype=F16, cache=torch.float8_e4m3fn),
        ]
    )
    executable = cached_ops.compiled(module, "tuned", target)
    labels = [call["kernel"] for call in executable.folder.manifest.calls]
    assert labels == [KERNEL + " with TMA" * (target in TMA), KERNEL, KERNEL]
    runtime.Model(executable).save(tmp_path)
    steps = [{0: (0, 3), 2: (0, 90)}, {0: (3, 4), 1: (0, 1), 2: (90, 91)}, {0: (2, 5)}]
    calls = [cached_ops.inputs_of(ranges) for ranges in steps]
    for inputs, results in zip(calls, simulation.run(tmp_path, calls, target).results, strict=True):
        for layer, got, wanted in zip(module, results, module(*inputs), strict=True):
            assert max(map(error, got, wanted)) < {BF16: 4e-3, F16: 1e-3, torch.float32: 1e-5}[layer.dtype], layer


@pytest.mark.exhaustive
def test_the_attention_of_an_encoder_decoder(tmp_path):
    torch.manual_seed(0)
    module = Together([cached_ops.OfAnEncoderDecoder(16, biased) for biased in (False, True)])
    executable = cached_ops.compiled(module, "tuned", "cuda:sm_90")
    assert [call["kernel"] == KERNEL for call in executable.folder.manifest.calls] == [True, True, False]
    runtime.Model(executable).save(tmp_path)
    calls = [cached_ops.inputs_of(ranges) for ranges in ({0: (0, 3), 2: (0, 70)}, {0: (3, 4), 2: (70, 71)})]
    for inputs, results in zip(calls, simulation.run(tmp_path, calls, "cuda:sm_90").results, strict=True):
        for got, wanted in zip(results, module(*inputs), strict=True):
            assert max(map(error, got, wanted)) < 1e-5
