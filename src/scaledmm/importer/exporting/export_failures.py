"""Words a failure of `torch.export`: where it is in the user's code, whose error it is, and what to do."""

from __future__ import annotations

import re
import traceback

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from scaledmm.errors import Diagnostic, Error, InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.importer.graphs.origins import is_library

_ROW_GUARD = re.compile(r"Constraints violated.*guard [^\n]*\b12[789]\b", re.DOTALL)
_ALIASED_STATE = "expected compiled_fn to be GraphModule"  # all that torch says of it
_SUBCLASS_IN_BODY = "no rule registered for HOP"
_WRITTEN_CONSTANT = re.compile(r"Constant (\S+) is mutated in the forward method.*", re.DOTALL)
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\](?P<file>(?P<package>\w+).*)")
# torchao asserts that an activation is contiguous, or fails on the ops that PyTorch's linear uses for one that is not.
_NEEDS_CONTIGUOUS = re.compile(r"contiguous|unimplemented operator.*aten\.expand")


def explained(error: Exception) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not is_library(frame.filename) and "contextlib" not in frame.filename]
    where = Origin("", users[-1].filename, users[-1].lineno or 0) if users else Origin()
    cause = str(error).strip() or type(error).__name__
    in_matmul = any("scaled_mm" in frame.name for frame in frames) or (users and "scaled_mm" in (users[-1].line or ""))
    if isinstance(error, GuardOnDataDependentSymNode):
        message = _depends_on_data(cause, bool(in_matmul))
    elif library_message := _raised_by_library(frames, cause):
        message = library_message
    elif in_matmul:
        return InvalidProgramError(Diagnostic(where, f"PyTorch refuses this call: {cause}"))
    else:
        if _ALIASED_STATE in cause:
            cause = "a tensor that it changes in place shares memory with another; give each its own, with clone()"
        if _SUBCLASS_IN_BODY in cause:
            cause = "a branch or a loop holds a tensor subclass, as torchao makes; quantise with scaledmm.quantize"
        cause = _WRITTEN_CONSTANT.sub(r"it writes to \1, which is no buffer; make it one with register_buffer", cause)
        if _ROW_GUARD.search(cause):
            cause += "\nIf these are torchao's MX or NVFP4 layers, mark the batch Dim.DYNAMIC: then any size will run"
        message = f"torch.export cannot trace the program: {cause}"
    return UnsupportedProgramError(Diagnostic(where, message))


def _depends_on_data(cause: str, in_matmul: bool) -> str:
    if in_matmul:
        return (
            "torch.export cannot trace this call, because one of its sizes depends on the data; multiply every row "
            "and mask the result, or use torch.compile, which leaves such sizes to PyTorch"
        )
    return (
        f"torch.export cannot trace the program, because it branches on data: {cause.splitlines()[0]}; "
        "use torch.where, or torch.compile, which leaves the branch to Python"
    )


def _raised_by_library(frames: traceback.StackSummary, cause: str) -> str | None:
    """None unless a package other than PyTorch raised the error."""
    frame = frames[-1]
    place = _INSTALLED.search(frame.filename)
    if place is None or place["package"] in ("torch", "scaledmm", "sympy"):
        return None
    statement = frame.line if (frame.line or "").startswith("assert") else ""
    suggestion = (
        "call .contiguous() on the input of the quantised layer"
        if place["package"] == "torchao" and _NEEDS_CONTIGUOUS.search(f"{statement} {cause}")
        else "check that the module runs on these inputs on a CPU, inside scaledmm.emulate(); if so, use torch.compile"
    )
    details = ", ".join(filter(None, [f"{place['file']}:{frame.lineno}", statement]))
    culprit = f"{place['package']} raised an error ({details})"
    return f"torch.export cannot trace the program, because {culprit}: {cause}; {suggestion}"
