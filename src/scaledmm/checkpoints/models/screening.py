"""Refusing a checkpoint by its config alone, before its weights are downloaded."""

from __future__ import annotations

from pathlib import Path

import torch

from scaledmm.checkpoints.models import configs, skeleton, trial
from scaledmm.checkpoints.tools import read_quantisation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError


def check_config(folder: Path, quantize: str | None) -> None:
    config = Fields.read(folder / "config.json")
    trial.refuse_unsupported(config)
    if read_quantisation(folder, config) and quantize:
        raise InputError(f"{folder} is quantised already; quantize applies only to an ordinary checkpoint")
    skeleton.build(configs.read(config), torch.float32)
