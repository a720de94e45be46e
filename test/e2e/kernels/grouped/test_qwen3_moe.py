"""A mixture of experts as transformers and torchao make it, routing and all."""

import pytest
import torch
import transformers
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, FqnToConfig, PerRow, quantize_

import scaledmm


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "vocab_size": 96, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
        config = transformers.Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, **sizes, **heads)
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.exhaustive
def test_it_compiles_with_a_dynamic_length_and_passes_verify():
    torch.manual_seed(0)
    model, recipe = Logits().eval(), Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())
    with scaledmm.emulate():
        quantize_(model, FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": recipe}), filter_fn=None)
    shapes = ({1: torch.export.Dim("tokens", max=512)},)
    program = torch.export.export(model, (torch.randint(96, (1, 7)),), dynamic_shapes=shapes)
    assert [(call.recipe, call.m) for call in scaledmm.check(program)] == [("RowWise", None)] * 2
    report = scaledmm.verify(program, (torch.randint(96, (1, 19)),))
    assert report.ok, report
    experts = [line for line in str(report).splitlines() if "RowWise" in line]
    assert len(experts) == 2 and all("fused quantiser" in line for line in experts), report
