"""Which stored tensor is which of a model's. transformers' own tables say so, and which tensors may go unused."""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from scaledmm.checkpoints.files.stored import Tensors
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import HIGH_PRECISION
from scaledmm.quantisation.lazy import Lazy

HEAD, _BODY = "lm_head", "model"
JOINED, HALVES = "gate_up_proj", ("gate_proj", "up_proj")
# Buffers that models once saved, and now compute.
_OUTDATED = (r"rotary_emb\.inv_freq$", r"\.masked_bias$")


class Names:
    """`whole` is as transformers builds it. A wrapper holds the language model beside towers for images or sound.

    transformers stacks experts and joins halves as it loads them. Here each part keeps its own scales, so each has a
    name: `experts.3.gate_proj` for an expert's linear, and `gate_up_proj.0` for the first half of a joined tensor.
    """

    def __init__(self, whole: Any, tensors: Tensors, is_wrapper: bool = False) -> None:
        self._tensors, self._whole = tensors, whole
        self._state = self._whole.state_dict()
        self._places = _places_within(whole) if is_wrapper else {}
        transforms = get_model_conversion_mapping(self._whole)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self._roots = {name.partition(".")[0] for name in self._state}
        self._ignored = [*_OUTDATED, *(self._whole._keys_to_ignore_on_load_unexpected or ())]
        self._buffers = {name for name, _ in self._whole.named_buffers()} - self._state.keys()
        self._in_whole: dict[str, str] = {}  # by stored name
        self._stored: dict[str, str] = {}  # by the name in the whole model, of a tensor or of any module above it
        self._transposable: set[str] = set()
        self._conversions: dict[tuple[str, Any], dict[str, str]] = defaultdict(dict)  # the pattern of each source
        for stored in sorted(tensors, key=loading.dot_natural_key):
            self._note(stored, self._converted(stored, self._renamed(stored)))
        self._rearranged = {name for key in self._conversions for name in self._convert(*key)}

    def stored(self, name: str) -> str:
        """Of a tensor or a module. One that the checkpoint lacks is named after the nearest module that it has."""
        whole = self.in_whole(name)
        parents = (whole.rsplit(".", up)[0] for up in range(whole.count(".") + 1))
        known = next((parent for parent in parents if parent in self._stored), None)
        return name if known is None else self._stored[known] + whole.removeprefix(known)

    def in_whole(self, name: str) -> str:
        """As transformers names it within the wrapper, if there is one."""
        root, dot, rest = name.partition(".")
        return self._places.get(root, root) + dot + rest

    def has(self, name: str) -> bool:
        return self.in_whole(name) in self._stored

    def may_be_transposed(self, name: str) -> bool:
        """Whether transformers transposes this stack of experts if its shape calls for that."""
        return self.in_whole(name) in self._transposable

    def is_rearranged(self, name: str) -> bool:
        """Whether this tensor is computed from stored ones."""
        return self.in_whole(name) in self._rearranged

    def is_ignored(self, stored: str) -> bool:
        name = self._in_whole.get(stored, stored)
        return name in self._buffers or any(re.search(pattern, name) for pattern in self._ignored)

    def is_in_a_tower(self, stored: str) -> bool:
        inside = tuple(f"{place}." for place in self._places.values())
        return bool(inside) and not self._in_whole.get(stored, inside[0]).startswith(inside)

    def _renamed(self, stored: str) -> str:
        name = self._rooted(loading.apply_renamings(stored, self._renamings))
        return stored if name not in self._state and stored in self._state else name

    def _rooted(self, name: str) -> str:
        """A checkpoint may be of the model without its wrapper or its head, or with a head."""
        prefix, (root, second, *_) = self._whole.base_model_prefix, f"{name}.".split(".")
        if self._places and root == _BODY and hasattr(self._whole.get_submodule(self._places[_BODY]), second):
            return self.in_whole(name)
        if root in self._roots:
            return name
        if root == prefix:
            return name.removeprefix(f"{prefix}.")
        return f"{prefix}.{name}" if hasattr(getattr(self._whole, prefix, None), root) else name

    def _converted(self, stored: str, name: str) -> str:
        """A linear's scales go where its weight goes."""
        owner, _, leaf = name.rpartition(".")
        for converter in self._converters:
            target, pattern = converter.rename_source_key(f"{owner}.weight")
            if pattern and (part := _part(converter, pattern, target, owner)):
                return f"{part}.{leaf}"
            target, pattern = converter.rename_source_key(name)
            if pattern is None or target not in self._state:
                continue
            if target == name and ".experts." in name and _is_transposing(converter):
                self._transposable.add(name)
            elif not self._places or target.startswith(tuple(self._places.values())):
                self._conversions[target, converter][stored] = pattern
            break
        return name

    def _note(self, stored: str, name: str) -> None:
        self._in_whole[stored] = name
        if (other := self._stored.get(name, stored)) != stored and other in self._tensors:
            raise InputError(f"{self._tensors.folder} has both {other} and {stored}, which are the same tensor {name}")
        self._stored[name] = stored
        while True:
            (name, _, leaf), (stored, _, stored_leaf) = name.rpartition("."), stored.rpartition(".")
            if not (name and stored and leaf == stored_leaf):
                return
            self._stored.setdefault(name, stored)

    def _convert(self, target: str, converter: Any) -> list[str]:
        """Has transformers' own operations make their targets, when those are read. They serve no quantised tensor."""
        patterns = self._conversions[target, converter]
        sources = {name: self._tensors.take(name, HIGH_PRECISION) for name in patterns}
        model = SimpleNamespace(config=self._whole.config, get_parameter=self._state.__getitem__)

        def converted(make: Callable[[Lazy], torch.Tensor]) -> Mapping[str, torch.Tensor]:
            own = copy.deepcopy(converter)
            for name, source in sources.items():
                own.add_tensor(target, name, patterns[name], functools.partial(make, source))
            results = own.convert(target, model=model, config=model.config)
            return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

        def load(name: str) -> torch.Tensor:
            return converted(lambda source: source.load())[name].contiguous()

        outlines = converted(lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta"))
        for name, outline in outlines.items():
            self._stored[name] = label = f"{name} (from {next(iter(sources))})"
            self._tensors.derive(label, Lazy(outline.dtype, tuple(outline.shape), functools.partial(load, name)))
        return list(outlines)


def _places_within(wrapper: Any) -> dict[str, str]:
    """Where the language model's body and its head are."""
    names = {module: name for name, module in wrapper.named_modules()}
    return {
        _BODY: names[wrapper.get_input_embeddings()].rpartition(".")[0],
        HEAD: names[wrapper.get_output_embeddings()],
    }


def _part(converter: Any, pattern: str, target: str, owner: str) -> str | None:
    """The name of the linear `owner`, if the converter only stacks it with others or joins it to its other half."""
    kinds, which = [type(each) for each in converter.operations], converter.source_patterns.index(pattern)
    parent, _, whole = target.removesuffix(".weight").rpartition(".")
    is_half = whole == JOINED and len(converter.source_patterns) == len(HALVES)
    if kinds == [loading.MergeModulelist, *[loading.Concatenate] * is_half]:
        return f"{parent}.{owner.split('.')[-2]}.{HALVES[which] if is_half else whole}"
    return f"{parent}.{whole}.{which}" if is_half and kinds == [loading.Concatenate] else None


def _is_transposing(converter: Any) -> bool:
    return [(type(each), getattr(each, "check_dims", False)) for each in converter.operations] == [
        (loading.Transpose, True)
    ]
