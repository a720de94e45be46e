"""Refusing a checkpoint by its config alone, before its weights are downloaded."""

from __future__ import annotations

from pathlib import Path

from scaledmm.checkpoints import architectures
from scaledmm.checkpoints.dialects import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError

_MOST_LAYERS = 1024  # without the tensors, nothing else bounds the time that building the model takes


def check_config(folder: Path, quantize: str | None) -> None:
    config = Fields.read(folder / "config.json")
    architectures.refuse_unsupported(config)
    if read_quantisation(folder, config) and quantize:
        raise InputError(f"{folder} is quantised already; quantize applies only to an ordinary checkpoint")
    architectures.build(config, _MOST_LAYERS)
