"""A compiled model, called as the original was."""

from __future__ import annotations

import os
import sys
from typing import Any

from scaledmm.core.signature import TENSOR, TensorSpec
from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import BY_NAME
from scaledmm.runtime import trees
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.boundary import NUMPY, TORCH
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.host import TensorTypes
from scaledmm.runtime.resident import DeviceTensor


class Model:
    """What `compile` and `load` return. It may be called from several threads."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self._signature = signature = executable.signature
        only_tensors = signature.arguments.children == (TENSOR,) * signature.positional
        self._flat_count = signature.positional if only_tensors else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the original's arguments. Torch tensors give torch tensors, and NumPy arrays give NumPy arrays."""
        place = TORCH if "torch" in sys.modules else NUMPY
        flat = len(args) == self._flat_count and not kwargs
        results, symbols = self._executable.call(args if flat else trees.flatten(self._signature, args, kwargs), place)
        return trees.unflatten(self._signature.result, iter(results), symbols)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder for `scaledmm.load`. It replaces an earlier model there, and no other file."""
        self._executable.folder.copy_to(folder.as_path(path))

    def to_device(self, tensor: Any) -> DeviceTensor:
        """A copy of a tensor on the model's device. A call that is given one leaves its results there too."""
        name = dtypes.name_of(getattr(tensor, "dtype", type(tensor).__name__))
        if name not in BY_NAME:
            raise InputError(f"to_device takes a torch tensor or a NumPy array of a type that models use, not {name}")
        self._executable.open()
        return self._executable.boundary.to_device(tensor, TensorTypes(TensorSpec("tensor", BY_NAME[name], ())))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._signature.inputs)
        outputs = ", ".join(map(str, self._signature.outputs))
        return f"<scaledmm model for {self._executable.folder.manifest.target.name}: ({inputs}) -> {outputs}>"
