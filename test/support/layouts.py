"""Quantises a saved model's tensors as its publishers lay them out, and keeps their values for transformers."""

import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_RESTORED = {
    r"^language_model\.model\.blocks": "language_model.model.layers",
    r"^model\.(layers\.\d+\.(attn|ffn|hc_))": r"\1",
    r"^model\.hc_head\.hc_": "hc_head_",
}
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def _scales(weight, rows, columns, top):
    """Powers of two that differ from block to block, and each value's own."""
    *stack, n, k = weight.shape
    padded = F.pad(weight.abs(), (0, -k % columns, 0, -n % rows))
    largest = padded.reshape(*stack, -1, rows, padded.shape[-1] // columns, columns).amax((-3, -1))
    scales = 2 ** ((largest / top).log2().ceil() + torch.randint(2, largest.shape))
    return scales, scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]


def _fp4(weight):
    codes = (weight[..., None] - _FP4).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), _FP4[codes]


# Each gives a weight's tensors by the endings of their names, and its values.


def fp8(ending, rows=128, columns=128, store=lambda scales: scales):
    def quantised(weight):
        scales, each = _scales(weight, rows, columns, 448)
        elements = (weight / each).to(E4M3)
        return {"": elements, ending: store(scales)}, elements.float() * each

    return quantised


def modelopt_fp8(weight):
    elements, scales = (
        (weight * 128).to(E4M3),
        {"weight_scale": torch.tensor(1 / 128), "input_scale": torch.tensor(0.1)},
    )
    return {"": elements, **scales}, elements.float() / 128


def modelopt_nvfp4(weight):
    scales, each = _scales(weight, 1, 16, 6)
    elements, values = _fp4(weight / each)
    single = {"weight_scale_2": torch.tensor(1 / 64), "input_scale": torch.tensor(0.01)}
    return {"": elements, "weight_scale": (scales * 64).to(E4M3), **single}, values * each


def deepseek_fp4(weight):
    scales, each = _scales(weight, 1, 32, 6)
    elements, values = _fp4(weight / each)
    return {"": elements.view(torch.int8), "scale": scales.to(E8M0)}, values * each


def _as_published(name):
    """transformers saves Kimi's and DeepSeek-V4's tensors under other names than it found them."""
    for pattern, published in _RESTORED.items():
        name = re.sub(pattern, published, name)
    return name


def publish(source, folder, section, formats, **config):
    """`formats` has a pattern for each kind of weight. `source` is left with the values that `folder` stands for."""
    tensors, stored = (
        {_as_published(name): x.clone() for name, x in load_file(source / "model.safetensors").items()},
        {},
    )
    for name, weight in tensors.items():
        quantised = next((each for pattern, each in formats.items() if re.search(pattern, name)), None)
        own, tensors[name] = quantised(weight) if quantised else ({"": weight}, weight)
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        stored |= {stem + ending if ending else name: x.contiguous() for ending, x in own.items()}
    assert all(any(re.search(pattern, name) for name in tensors) for pattern in formats)
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    save_file({name: x.contiguous() for name, x in tensors.items()}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | config | {"quantization_config": section}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
