"""What `evaluate` found, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

from scaledmm.core.tables import aligned

_LAYERS_SHOWN = 20


@dataclass(frozen=True)
class Layer:
    name: str
    harm: float  # the report's `kl` or `distance`, were only this layer quantised


@dataclass(frozen=True)
class Output:
    name: str
    distance: float  # the norm of the difference, over the norm of the original's output
    cosine: float


@dataclass(frozen=True, repr=False)
class LanguageReport:
    kl: float  # of the next token's distribution from the original's, in nats, as a mean over the tokens
    perplexity: float
    original_perplexity: float
    agreement: float  # the share of tokens after which the two find the same one likeliest
    tokens: int  # that were predicted
    windows: int
    layers: tuple[Layer, ...] = ()  # the most harmful first

    def __repr__(self) -> str:
        rows = [
            ("KL from the original", f"{self.kl:.4f}"),
            ("perplexity", f"{self.perplexity:.2f}, and the original's {self.original_perplexity:.2f}"),
            ("same top token", f"{self.agreement:.1%}"),
            ("tokens", f"{self.tokens}, in {self.windows} window{'s' * (self.windows > 1)}"),
        ]
        return "\n".join([*aligned(rows), *_ranking(self.layers, "KL alone, estimated")])


@dataclass(frozen=True, repr=False)
class DistanceReport:
    distance: float  # of the farthest output
    cosine: float  # of the same one
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...] = ()  # the most harmful first

    def __repr__(self) -> str:
        rows = [(each.name, f"{each.distance:.4f}", f"{each.cosine:.6f}") for each in self.outputs]
        return "\n".join([*aligned([("", "distance", "cosine"), *rows]), *_ranking(self.layers, "distance alone")])


def nan_first(figure: float) -> float:
    """A key that sorts the worst figure first."""
    return -math.inf if math.isnan(figure) else -figure


def as_json(report: LanguageReport | DistanceReport) -> str:
    """JSON has neither NaN nor infinity, so those are null."""

    def finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in items}

    return json.dumps(dataclasses.asdict(report, dict_factory=finite), indent=2)


def _ranking(layers: tuple[Layer, ...], title: str) -> list[str]:
    if not layers:
        return []
    rows = [(layer.name or "-", f"{layer.harm:.5f}") for layer in layers[:_LAYERS_SHOWN]]
    others = [f"and {more} less harmful, which --json and `layers` list"] if (more := len(layers) - len(rows)) else []
    return ["", *aligned([("layer", title), *rows]), *others]
