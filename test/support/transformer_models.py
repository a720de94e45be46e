"""One-layer copies of well-known models, quantised by torchao, with an input for each."""

import torch
import transformers
from support import torchao_models

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}


class Output(torch.nn.Module):
    """Gives a model's first result alone."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, *inputs):
        return self.model(*inputs, **self.options)[0]


def _minilm():
    model = transformers.BertModel(transformers.BertConfig(**_SIZES, vocab_size=50), add_pooling_layer=False)
    return Output(model), (torch.randint(50, (2, 8)), (torch.arange(8) < torch.tensor([[8], [5]])).long())


def _vit():
    config = transformers.ViTConfig(**_SIZES, image_size=16, patch_size=8)
    return Output(transformers.ViTModel(config, add_pooling_layer=False)), (torch.randn(1, 3, 16, 16).bfloat16(),)


def _whisper_encoder():
    sizes = {"d_model": 64, "encoder_ffn_dim": 128, "encoder_attention_heads": 2, "encoder_layers": 1}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=6)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Output(model), (torch.randn(1, 8, 12).bfloat16(),)


def _smollm2_prefill():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, num_key_value_heads=1, vocab_size=64))
    return Output(model, use_cache=False), (torch.randint(64, (1, 8)),)


MODELS = {"minilm": _minilm, "vit": _vit, "whisper": _whisper_encoder, "smollm2": _smollm2_prefill}


def unquantised(name):
    """The module and its inputs. The weights are large enough for attention to be sharp."""
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    for key, tensor in module.eval().requires_grad_(False).bfloat16().named_parameters():
        tensor.normal_(1.0 if "norm" in key.lower() and key.endswith("weight") else 0.0, 0.15)
    return module, inputs


def quantised(name, recipe):
    module, inputs = unquantised(name)
    return torchao_models.quantise(module, recipe, *inputs), inputs
