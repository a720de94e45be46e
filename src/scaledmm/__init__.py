"""A compiler for PyTorch's low-precision matmul. The names in `__all__` are public; every submodule is private."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from scaledmm.core.garbage import full_collections_deferred
from scaledmm.errors import CompilerError, DeviceError, Error, InputError, InvalidProgramError, UnsupportedProgramError

if TYPE_CHECKING:
    from scaledmm import reference
    from scaledmm.api import check, compile
    from scaledmm.checkpoints import from_pretrained
    from scaledmm.comparison import verify
    from scaledmm.evaluation import evaluate
    from scaledmm.importer.files import load_program, save_program
    from scaledmm.quantisation.modules import quantize
    from scaledmm.reference.emulation import emulate
    from scaledmm.runtime.loading import load
    from scaledmm.serving.app import asgi_app

__version__ = "0.2.0"
__all__ = [
    "CompilerError",
    "DeviceError",
    "Error",
    "InputError",
    "InvalidProgramError",
    "UnsupportedProgramError",
    "asgi_app",
    "check",
    "compile",
    "emulate",
    "evaluate",
    "from_pretrained",
    "load",
    "load_program",
    "quantize",
    "reference",
    "save_program",
    "verify",
]

# Imported on first use, so that `load` needs neither torch nor a compiler.
_HOMES = {
    "asgi_app": "serving.app",
    "check": "api",
    "compile": "api",
    "emulate": "reference.emulation",
    "evaluate": "evaluation",
    "from_pretrained": "checkpoints",
    "load": "runtime.loading",
    "load_program": "importer.files",
    "quantize": "quantisation.modules",
    "save_program": "importer.files",
    "verify": "comparison",
}


def __getattr__(name: str) -> Any:
    if name == "reference":
        return _module(name, needed_for=name)
    if name in _HOMES:
        return getattr(_module(_HOMES[name], needed_for=name), name)
    raise AttributeError(f"module 'scaledmm' has no attribute {name!r}")


def _module(name: str, needed_for: str) -> ModuleType:
    try:
        with full_collections_deferred():
            return importlib.import_module(f"scaledmm.{name}")
    except ModuleNotFoundError as error:
        suggestion = "this install can only load and run models; install scaledmm with its dependencies"
        suggestion = "install scaledmm[serve]" if name.startswith("serving") else suggestion
        raise ModuleNotFoundError(f"scaledmm.{needed_for} needs {error.name}: {suggestion}", name=error.name) from error
