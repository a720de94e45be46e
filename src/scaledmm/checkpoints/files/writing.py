"""Writes a checkpoint's folder, with one tensor in memory at a time."""

from __future__ import annotations

import itertools
import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaledmm.checkpoints.files import pipelines
from scaledmm.checkpoints.files.sources import INDEX, NAMED, WHOLE
from scaledmm.core.weights import Weight
from scaledmm.formats import dtypes
from scaledmm.quantisation.lazy import Lazy
from scaledmm.runtime.artifact import safetensors, staging

SHARD_BYTES = 5 * 10**9
_CONFIG = "config.json"
# What goes with a model and does not depend on its weights. No code is copied, so the config names none.
_KEPT = (
    *("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*"),
    *(pipelines.MODULES, pipelines.CONFIG, "sentence_*.json", "normalizer.json", "*piece*.model", "*.spm"),
    *("tokenizer*.json", "tokenizer.model*", "tekken.json", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_DROPPED = (NAMED, "auto_map")


def write(
    source: Path, output: Path, config: Mapping[str, Any], tensors: Mapping[str, Lazy], check: Callable[[], None]
) -> None:
    """A checkpoint of these tensors, with the tokenizer and the like of `source`. `check` may refuse it at the end."""
    kept = *_KEPT, *pipelines.nested_patterns(source)
    with staging.filling_folder(output, last=_CONFIG) as staged:
        for file in filter(Path.is_file, itertools.chain.from_iterable(map(source.glob, kept))):
            (copy := staged / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        shards = _shards(tensors)
        for file_name, shard in shards.items():
            _write_shard(staged / file_name, shard)
        if len(shards) > 1:
            files = {name: file_name for file_name, shard in shards.items() for name in shard}
            total = sum(map(size_of, tensors.values()))
            _write_json(staged / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
        _write_json(staged / _CONFIG, {key: value for key, value in config.items() if key not in _DROPPED})
        check()


def size_of(tensor: Lazy) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _shards(tensors: Mapping[str, Lazy]) -> dict[str, dict[str, Lazy]]:
    """By their files' names. A layer's tensors stay together."""
    shards: list[dict[str, Lazy]] = []
    room = 0
    for _, names in itertools.groupby(tensors, lambda name: name.rpartition(".")[0]):
        layer = {name: tensors[name] for name in names}
        if (size := sum(map(size_of, layer.values()))) > room or not shards:
            shards.append({})
            room = SHARD_BYTES
        shards[-1] |= layer
        room -= size
    if len(shards) == 1:
        return {WHOLE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _write_shard(path: Path, tensors: Mapping[str, Lazy]) -> None:
    """The widest types lie first, so that all are aligned. They are computed in their own order, which shares work."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    outline = {name: _outline(tensors[name]) for name in names}
    with path.open("wb") as file:
        start = file.write(safetensors.header(outline, {"format": "pt"}))
        offsets = itertools.accumulate((weight.nbytes for weight in outline.values()), initial=start)
        places = dict(zip(names, offsets, strict=False))
        for name, tensor in tensors.items():
            file.seek(places[name])
            file.write(tensor.load().reshape(-1).view(torch.uint8).numpy().data)


def _outline(tensor: Lazy) -> Weight:
    return Weight(dtypes.BY_NAME[dtypes.name_of(tensor.dtype)], tensor.shape, lambda: np.empty(0))


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
