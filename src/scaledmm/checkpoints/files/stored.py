"""A checkpoint's tensors, in one file or in shards. Each is read only when it is needed, and must be used."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import torch

from scaledmm.checkpoints.files.sources import weight_files
from scaledmm.core.weights import Weight
from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import DType
from scaledmm.quantisation.lazy import Lazy, torch_dtype
from scaledmm.runtime.artifact import safetensors

_NAMED_IN_A_MESSAGE = 5


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors: dict[str, Lazy] = {}
        self._checked: dict[str, Lazy] = {}  # one for each name, so that tied weights stay one
        for path in weight_files(folder):
            found = as_lazy(path)
            if twice := found.keys() & self._tensors.keys():
                raise InputError(f"{folder} has the tensor {min(twice)} in two files")
            self._tensors |= found
        self._unused = set(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def outline(self, name: str) -> Lazy:
        """The tensor as it is, to look at or to derive others from. That does not count as using it."""
        return self._tensors[name]

    def derive(self, name: str, tensor: Lazy) -> None:
        """Adds one that is computed from stored ones."""
        self._tensors[name] = tensor
        self._unused.add(name)

    def take(self, name: str, types: Collection[DType], *shapes: tuple[int, ...]) -> Lazy:
        """The tensor, which must have one of these types, and of these shapes if any. Loading it checks its values."""
        if name not in self._tensors:
            layer = name.rpartition(".")[0] + "."
            others = [other.removeprefix(layer) for other in self._tensors if other.startswith(layer)]
            found = f"; that layer has {_listed(others)}" if others else ""
            raise InputError(f"{self.folder} is missing the tensor {name}, which its config calls for{found}")
        tensor = self._tensors[name]
        if tensor.shape not in (shapes := shapes or (tensor.shape,)) or tensor.dtype not in map(torch_dtype, types):
            found = f"{dtypes.name_of(tensor.dtype)} {list(tensor.shape)}"
            needed = f"{' or '.join(type.name for type in types)} {list(shapes[0])}"
            raise InputError(f"{self.folder}: the tensor {name} is {found}, but the config calls for {needed}")
        self._unused.discard(name)
        load = functools.partial(self._load_finite, name, dtypes.E8M0 in types)
        return self._checked.setdefault(name, Lazy(tensor.dtype, tensor.shape, load))

    def _load_finite(self, name: str, bytes_are_e8m0: bool) -> torch.Tensor:
        tensor = self._tensors[name].load()
        is_e8m0 = bytes_are_e8m0 and tensor.dtype == torch.uint8
        extremes = _extremes(tensor.view(torch.float8_e8m0fnu) if is_e8m0 else tensor)
        # A bias of -inf turns an expert or a token off.
        if any(math.isnan(each) or (math.isinf(each) and not name.endswith("bias")) for each in extremes):
            fault = "a NaN" if any(map(math.isnan, extremes)) else "an infinity"
            raise InputError(f"{self.folder}: the tensor {name} holds {fault}; copy or quantise the checkpoint again")
        return tensor

    def take_scale(self, name: str, types: Collection[DType]) -> torch.Tensor:
        """One positive float32, of shape [1]."""
        self.take(name, types, (1,), (), (1, 1))
        scale = self._tensors[name].load().float().reshape(1)
        if not 0 < scale.item() < torch.inf:
            raise InputError(f"{self.folder}: the scale {name} is {scale.item()}; was that layer calibrated?")
        return scale

    def skip_one(self, name: str) -> None:
        self._unused.discard(name)

    def skip(self, is_unneeded: Callable[[str], object]) -> list[str]:
        """Lets the tensors of such names go unused, and returns those that were."""
        skipped = sorted(filter(is_unneeded, self._unused))
        self._unused.difference_update(skipped)
        return skipped

    def check_all_used(self) -> None:
        if self._unused:
            raise InputError(
                f"{self.folder} has unused tensors, which its config does not account for: {_listed(self._unused)}"
            )


def as_lazy(path: Path) -> dict[str, Lazy]:
    """The tensors of a safetensors file."""
    contents = safetensors.map_file(path)
    return {
        name: Lazy(torch_dtype(weight.dtype), weight.shape, functools.partial(_read, weight, contents))
        for name, weight in safetensors.parse(contents, str(path)).tensors.items()
    }


def _read(weight: Weight, contents: safetensors.Contents) -> torch.Tensor:
    """A copy, after which the file's pages no longer count as this process's memory."""
    tensor = torch.from_numpy(np.array(weight.load())).view(torch_dtype(weight.dtype))
    if isinstance(contents, mmap.mmap):
        with contextlib.suppress(OSError):
            contents.madvise(mmap.MADV_DONTNEED)
    return tensor


def _extremes(tensor: torch.Tensor) -> list[float]:
    """Values among which is any NaN or infinity that the tensor holds. FP4 and integers have neither."""
    if not tensor.numel():
        return []
    if tensor.dtype in map(torch_dtype, dtypes.HIGH_PRECISION):
        return [each.item() for each in tensor.aminmax()]
    if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu):  # a NaN is the largest code of its sign
        return [tensor.view(codes).max().view(tensor.dtype).item() for codes in (torch.uint8, torch.int8)]
    return []


def _listed(names: Collection[str]) -> str:
    rest = len(names) - _NAMED_IN_A_MESSAGE
    return ", ".join(sorted(names)[:_NAMED_IN_A_MESSAGE]) + (f" and {rest} more" if rest > 0 else "")
