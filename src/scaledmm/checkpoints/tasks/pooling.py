"""What sentence-transformers puts after its transformer: pooling, and then modules on one vector for each text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scaledmm.checkpoints.files import pipelines
from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.core.fields import Fields
from scaledmm.errors import UnsupportedProgramError
from scaledmm.formats.dtypes import HIGH_PRECISION

_VECTOR = "sentence_embedding"  # the feature that pooling writes
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Softplus", "Mish")


def _sum(states: Tensor, weights: Tensor) -> Tensor:
    """Padding may hold any number."""
    weights = weights.unsqueeze(2).float()
    return torch.where(weights > 0, states * weights, 0).sum(1)


def _total(weights: Tensor) -> Tensor:
    return weights.sum(1, keepdim=True).float().clamp(min=1e-9)


def _places(mask: Tensor) -> Tensor:
    """Each token's position from 1, or 0 for one that is left out."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def last(states: Tensor, mask: Tensor) -> Tensor:
    places = _places(mask)
    return _sum(states, mask * (places == places.amax(1, keepdim=True)))


def _first(states: Tensor, mask: Tensor) -> Tensor:
    """If a prompt is all that a text has, this is the prompt's first token."""
    ranks = 2 * mask.shape[1] * mask - _places(torch.ones_like(mask))
    return _sum(states, ranks == ranks.amax(1, keepdim=True))


# By name, each with the flag that older files set for it. Several are joined in this order.
MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", _first),
    "max": ("max_tokens", lambda states, mask: torch.where(mask.unsqueeze(2) > 0, states, -torch.inf).amax(1)),
    "mean": ("mean_tokens", lambda states, mask: _sum(states, mask) / _total(mask)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, mask: _sum(states, mask) / _total(mask).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda states, mask: _sum(states, _places(mask)) / _total(_places(mask))),
    "lasttoken": ("lasttoken", last),
}


class Pooling(nn.Module):
    """From states [texts, tokens, width] and the mask of those that count, to float32 vectors."""

    def __init__(self, modes: Sequence[str], includes_prompt: bool = True, after: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.modes, self.includes_prompt, self.after = modes, includes_prompt, nn.Sequential(*after)
        self.width: int | None = None  # to which a vector is cut at last

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        vectors: Tensor = self.after(torch.cat([MODES[mode][1](states.float(), mask) for mode in self.modes], 1))
        return vectors[:, : self.width]


class _Normalize(nn.Module):
    def __init__(self, config: Fields) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


class _LayerNorm(nn.Module):
    def __init__(self, config: Fields) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.get("dimension", int))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm.forward(x)


class _Dense(nn.Module):
    def __init__(self, config: Fields) -> None:
        super().__init__()
        k, n = config.get("in_features", int), config.get("out_features", int)
        name = config.get("activation_function", str, default="torch.nn.Tanh")
        if not name.startswith("torch.") or (kind := name.rpartition(".")[2]) not in _ACTIVATIONS:
            raise config.unsupported("activation_function", "this activation", f"it runs {', '.join(_ACTIVATIONS)}")
        self.linear, self.activation = nn.Linear(k, n, config.get("bias", bool, default=True)), getattr(nn, kind)()
        has_residual = config.get("use_residual", bool, default=False)
        self.residual = None if not has_residual else nn.Identity() if k == n else nn.Linear(k, n, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


# By their classes' names. Their parameters have the names that the library's have.
_AFTER: dict[str, Callable[[Fields], nn.Module]] = {
    "Dense": _Dense,
    "Dropout": nn.Identity,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
}


def check(folder: Path, modules: Sequence[pipelines.Module]) -> None:
    """`modules` are those after the transformer."""
    for index, module in enumerate(modules or [pipelines.Module("nothing")]):
        if module.kind not in (_AFTER if index else ("Pooling",)):
            raise UnsupportedProgramError(
                f"{folder / pipelines.MODULES} has {module.type} as its module {index + 1}; after the transformer, "
                f"scaledmm runs a Pooling, and then any of {', '.join(_AFTER)}"
            )


def read(folder: Path, modules: Sequence[pipelines.Module], result: str = _VECTOR) -> Pooling:
    """`result` is the feature that the last module must write."""
    check(folder, modules)
    after, feature = [], _VECTOR
    for module in modules[1:]:
        config = Fields.read(folder / module.path / "config.json", optional=module.kind in ("Normalize", "Dropout"))
        if config.get("module_input_name", str, default=_VECTOR) != feature:
            raise config.unsupported("module_input_name", f"a module that reads anything but {feature} here")
        feature = config.get("module_output_name", str, default=feature)
        with torch.device("meta"):
            layer = _AFTER[module.kind](config)
        after.append(_filled(layer, folder / module.path))
    if feature != result:
        raise UnsupportedProgramError(f"the modules of {folder} end in {feature}, but this task needs {result}")
    config = Fields.read(folder / modules[0].path / "config.json")
    flagged = [mode for mode, (flag, _) in MODES.items() if config.get(f"pooling_mode_{flag}", bool, default=False)]
    modes = config.items("pooling_mode", str, default=flagged or ["mean"])
    if not modes or set(modes) - MODES.keys():
        raise config.unsupported("pooling_mode", "this pooling", f"it runs {', '.join(MODES)}")
    return Pooling(modes, config.get("include_prompt", bool, default=True), after).eval().requires_grad_(False)


def _filled(layer: nn.Module, folder: Path) -> nn.Module:
    if outline := layer.state_dict():
        tensors = Tensors(folder)
        found = {name: tensors.take(name, HIGH_PRECISION, tuple(x.shape)).load().float() for name, x in outline.items()}
        tensors.check_all_used()
        layer.load_state_dict(found, assign=True)
    return layer
