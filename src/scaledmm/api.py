"""`scaledmm.compile` and `scaledmm.check`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from scaledmm import runtime, targets, verifiers
from scaledmm.core.options import Options
from scaledmm.core.progress import compile_stage
from scaledmm.driver import inspection, pipeline
from scaledmm.errors import InputError
from scaledmm.importer import frozen
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.language_model import LanguageModel

Compilable = ExportedProgram | torch.nn.Module | str | os.PathLike[str]


def compile(
    program: Compilable | Mapping[str, ExportedProgram],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    kernels: str = "tuned",
    threads: int | None = None,
    *,
    v1_scales: str | None = None,
    device: int | str | None = None,
    tuning: str | os.PathLike[str] | None = None,
) -> runtime.Model | LanguageModel:
    """Compiles a program, and returns a model that is called like the original and can be saved.

    The TOSA of a checkpoint gives a language model, as `from_pretrained` does.

    Args:
        program: An `ExportedProgram`, the path of a `.pt2`, `.mlir` or `.tosa` file, or a module to export. A dict
            of exported programs gives `model.functions` of those names, which share the tensors that they share.
        args, kwargs, dynamic_shapes: For a module, as in `torch.export.export`.
        target: A name that `scaledmm targets` lists. The device is needed only to call the model.
        kernels: "tuned", or "portable" to compile each matmul's TOSA itself.
        threads: How many CPU threads a call may use. By default, all.
        v1_scales: "swizzled" or "unswizzled", for block scales given to the older `torch._scaled_mm` that fit both.
        device: The index of the GPU to run on, by default 0.
        tuning: The table of tiles that the GPU check wrote for this target.
    """
    index = targets.device_index(device)
    options = Options(targets.resolve(target, index, tuning), kernels, v1_scales)
    given = args, kwargs, dynamic_shapes
    with compile_stage("tracing"):
        source = _functions(program, *given) if isinstance(program, Mapping) else as_source(program, *given)
        module = program if isinstance(program, torch.nn.Module) else None
        executable = pipeline.compile_executable(source, options, threads, index, module)
    pipeline.warn_if_unquantised(executable.folder.manifest.calls)
    return LanguageModel(executable) if settings.is_language_model(executable.folder) else runtime.Model(executable)


def check(
    program: Compilable,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    v1_scales: str | None = None,
) -> list[verifiers.Call]:
    """Verifies each scaled matmul by PyTorch's rules, without compiling. Takes its arguments as `compile` does.

    Returns:
        The calls in order. One that is valid but that `compile` would refuse carries the reason.

    Raises:
        InvalidProgramError: With every call that breaks a rule.
    """
    options = Options(targets.resolve("cpu"), "portable", v1_scales)
    return inspection.verified_calls(as_source(program, args, kwargs, dynamic_shapes), options)


def as_source(
    program: Compilable, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram | Path:
    if isinstance(program, torch.nn.Module):
        if args is None and kwargs is None:
            raise InputError("a module needs example inputs: pass them as a tuple, as in compile(module, (x,))")
        check_containers(args, kwargs)
        return frozen.exported(program, args or (), kwargs, dynamic_shapes)
    if not isinstance(program, (ExportedProgram, str, os.PathLike)):
        raise InputError(f"expected an ExportedProgram, a torch.nn.Module or a path, not a {type(program).__name__}")
    if args is not None or kwargs is not None or dynamic_shapes is not None:
        raise InputError("args, kwargs and dynamic_shapes apply only to a module: an exported program has its own")
    return program if isinstance(program, ExportedProgram) else Path(program)


def _functions(programs: Mapping[str, ExportedProgram], *for_a_module: Any) -> Mapping[str, ExportedProgram]:
    """Programs from files would share no tensor. Modules could pass state on in attributes, which nothing checks."""
    if not programs:
        raise InputError("the dict of programs is empty; give a name and an ExportedProgram for each function")
    for name, program in programs.items():
        if not (isinstance(name, str) and re.fullmatch(r"(?!scaledmm_)[A-Za-z]\w*", name, re.ASCII)):
            rule = "ASCII letters, digits and _, starting with a letter and not with scaledmm_"
            raise InputError(f"{name!r} cannot name a function; use {rule}")
        if not isinstance(program, ExportedProgram):
            raise InputError(f"the function {name!r} is a {type(program).__name__}; export it with torch.export.export")
        as_source(program, *for_a_module)
    return programs


def check_containers(args: object, kwargs: object) -> None:
    if not isinstance(args, (tuple, list, type(None))):
        raise InputError(f"args must be a tuple of inputs, as in (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, (Mapping, type(None))):
        raise InputError(f"kwargs must be a dict of inputs by name, not a {type(kwargs).__name__}")
