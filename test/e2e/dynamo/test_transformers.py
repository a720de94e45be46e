"""Whole transformers under torch.compile."""

import pytest
import torch
import transformers
from support import torchao_models
from support.checkpoints import random_model


def quantised(model):
    """In float32, so that few activations round to another FP8 value than eager's."""
    return torchao_models.quantise(model, "fp8_per_row", None)


def test_a_block_is_one_piece_and_equal_blocks_compile_once(builds, iree_runs):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=64, num_attention_heads=2, intermediate_size=96)
    config._attn_implementation = "sdpa"
    blocks = [quantised(transformers.models.bert.modeling_bert.BertLayer(config)) for _ in range(2)]

    def both(x):
        return blocks[1](blocks[0](x).flip(1))  # PyTorch flips, between two pieces

    x = torch.randn(2, 9, 64)
    with torch.no_grad():
        got, expected = torch.compile(both, backend="scaledmm", fullgraph=True)(x), both(x)
    assert (len(builds), len(iree_runs)) == (2, 1)
    assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.exhaustive
def test_prompts_of_any_length_share_their_pieces(iree_runs):
    model = quantised(random_model("llama", num_hidden_layers=2))
    prompts = [torch.arange(3, 3 + length)[None] for length in (5, 9)]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = [model.generate(prompt, **options).logits[0] for prompt in prompts]
    model.forward, counts = torch.compile(model.forward, backend="scaledmm", dynamic=True), []
    for prompt, logits in zip(prompts, expected, strict=True):
        assert (model.generate(prompt, **options).logits[0] - logits).norm() < 0.01 * logits.norm()
        counts.append(len(iree_runs))
    assert counts[0] == counts[1] <= 2  # one for the prompt, and one for a token
