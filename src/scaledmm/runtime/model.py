"""A compiled model, called as the original was."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from scaledmm.core.signature import TENSOR, Signature, TensorSpec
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

    def __init__(self, executable: Executable, function: str | None = None) -> None:
        self._executable, self._function = executable, function

    @functools.cached_property
    def functions(self) -> Mapping[str, Model]:
        """Each function by name, called as its own program was. They share this model's weights and state."""
        names = self._executable.folder.manifest.signatures()
        return _Functions({name: Model(self._executable, name) for name in names})

    @functools.cached_property
    def _signature(self) -> Signature:
        return self._executable.signature(self._function)

    @functools.cached_property
    def _flat_count(self) -> int | None:
        only_tensors = self._signature.arguments.children == (TENSOR,) * self._signature.positional
        return self._signature.positional if only_tensors else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the original's arguments. Torch tensors give torch tensors, and NumPy arrays give NumPy arrays."""
        place = TORCH if "torch" in sys.modules else NUMPY
        flat = len(args) == self._flat_count and not kwargs
        tensors = args if flat else trees.flatten(self._signature, args, kwargs)
        results, symbols = self._executable.call(tensors, place, False, self._function)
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
        manifest = self._executable.folder.manifest
        if self._function is None and len(manifest.signatures()) > 1:
            return f"<scaledmm model for {manifest.target.name}, with the functions {', '.join(self.functions)}>"
        inputs = ", ".join(f"{spec.name}: {spec}" for spec in self._signature.inputs)
        outputs = ", ".join(map(str, self._signature.outputs))
        return f"<scaledmm model for {manifest.target.name}: ({inputs}) -> {outputs}>"


class _Functions(dict[str, Model]):
    def __missing__(self, name: str) -> Model:
        raise InputError(f"the model has no function {name!r}; name one of {', '.join(self)}")
