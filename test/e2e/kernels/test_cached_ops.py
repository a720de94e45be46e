"""The kernels of the cached ops against their eager forms, over calls that mix sequences, wrap around and rewind."""

import pytest
import torch
from support.cached_ops import (
    Attention,
    Convolution,
    DeltaRule,
    IndexScores,
    OfAnEncoderDecoder,
    Recall,
    Together,
    compiled,
    inputs_of,
)
from support.checkpoints import error

import scaledmm


def check(module, executable, calls):
    for ranges in calls:
        inputs = inputs_of(ranges)
        for layer, got, wanted in zip(module, executable.run(inputs), module(*inputs), strict=True):
            exact = getattr(layer, "dtype", torch.float32) == torch.float32
            assert max(map(error, got, wanted)) < (1e-5 if exact else 4e-3), (ranges, layer)


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_attention(kernels):
    torch.manual_seed(0)
    module = Together(
        [
            Attention(6, 2, (24, 24), rotation=True),
            Attention(3, 3, (20, 36), window=70, softcap=1.5, sinks=True),
            Attention(4, 2, (32, 32), window=300, cache=torch.float8_e4m3fn),
            Attention(5, 1, (16, 16), window=2, dtype=torch.bfloat16),
        ]
    )
    executable = compiled(module, kernels)
    decoding = {0: (3, 4), 1: (1, 2), 2: (500, 501)}
    long = [{2: (501, 1013)}, {1: (2, 3), 2: (1013, 1300)}, {2: (1300, 1301)}, {2: (789, 795)}]
    check(module, executable, [{0: (0, 3), 1: (0, 1), 2: (0, 500)}, decoding, *long])
    with pytest.raises(scaledmm.InputError, match="whose earlier tokens the cache holds"):
        executable.run(inputs_of({2: (788, 789)}))
    check(module, executable, [{0: (2, 9), 2: (0, 2)}, {2: (1, 2)}])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_the_attention_of_an_encoder_decoder(kernels):
    torch.manual_seed(0)
    module = Together([OfAnEncoderDecoder(24, False, torch.bfloat16), OfAnEncoderDecoder(24, True)])
    check(module, compiled(module, kernels), [{0: (0, 3), 2: (0, 500)}, {0: (3, 4), 1: (0, 1), 2: (500, 501)}])


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_recurrences(kernels):
    torch.manual_seed(0)
    module = Together([Convolution(40, 4), Convolution(9, 2), DeltaRule(), DeltaRule(corrects=False)])
    executable = compiled(module, kernels)
    calls = [{0: (0, 2), 2: (0, 500)}, {0: (2, 3), 1: (0, 1), 2: (500, 530)}, {1: (1, 2)}, {0: (0, 5), 2: (530, 531)}]
    check(module, executable, calls)
    with pytest.raises(scaledmm.InputError, match="whose earlier tokens the cache holds"):
        executable.run(inputs_of({2: (530, 531)}))


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_sparse_attention(kernels):
    torch.manual_seed(0)
    recalls = [Recall(32, cache=torch.float8_e4m3fn), Recall(5, window=6), Recall(24, stride=4, cache=torch.bfloat16)]
    module = Together([*recalls, IndexScores(1, 8, 16, cache=torch.bfloat16), IndexScores(2, 3, 10, stride=4)])
    long = [{2: (301, 800)}, {1: (2, 3), 2: (800, 1300)}, {2: (1300, 1400)}, {2: (1001, 1006)}]
    calls = [{0: (0, 3), 1: (0, 1), 2: (0, 300)}, {0: (3, 4), 1: (1, 2), 2: (300, 301)}, *long]
    check(module, compiled(module, kernels), calls)
