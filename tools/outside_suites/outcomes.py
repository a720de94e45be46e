"""What becomes of a case, and how many cases share one compile."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import inspection

RIGHT, COMPILED, REFUSED, WRONG, INTERNAL = "right", "compiled", "refused", "wrong", "internal error"
GOOD, FAULTS = (RIGHT, COMPILED), (WRONG, INTERNAL)
_CLEAR_ERRORS = (scaledmm.InvalidProgramError, scaledmm.UnsupportedProgramError, scaledmm.InputError)
_NAME = re.compile(r'(?<=func\.func @)[\w.$]+|(?<=sym_name = ")[^"]+')
_IN_ONE_MODULE = 24
V1_SCALES = "swizzled"  # as torch-mlir's tests mean them


@dataclass
class Outcome:
    verdict: str
    detail: str = ""
    kernels: tuple = ()


def bytes_of(result):
    """A model gives a torch tensor where NumPy lacks the type."""
    if isinstance(result, torch.Tensor):
        return result.reshape(-1).view(torch.uint8).numpy()
    return result.reshape(-1).view(np.uint8)


def failure(error):
    if isinstance(error, _CLEAR_ERRORS):
        return Outcome(REFUSED, re.sub(r"\S*case\.mlir:\d+: ", "", str(error)))
    return Outcome(INTERNAL, f"{type(error).__name__}: {error}")


def judged(functions, judge=lambda name, model: Outcome(COMPILED)):
    """The outcome of each function, given as text by its name. `judge` gets each one that compiles."""
    outcomes, kernels = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "case.mlir")
        for name, text in functions.items():
            try:
                kernels[name] = _kernels(file, text)
            except Exception as error:
                outcomes[name] = failure(error)
        names = list(kernels)
        pending = [names[start : start + _IN_ONE_MODULE] for start in range(0, len(names), _IN_ONE_MODULE)]
        while pending:
            batch = pending.pop()
            file.write_text("\n".join(_NAME.sub(f"case_{i}", functions[name], 1) for i, name in enumerate(batch)))
            try:
                models = scaledmm.compile(file, threads=1, v1_scales=V1_SCALES).functions
            except Exception as error:
                if batch[1:]:
                    pending += [batch[::2], batch[1::2]]
                else:
                    outcomes[batch[0]] = failure(error)
                continue
            for index, name in enumerate(batch):
                try:
                    outcomes[name] = judge(name, models[f"case_{index}" if batch[1:] else "main"])
                except scaledmm.Error as error:
                    outcomes[name] = failure(error)
                outcomes[name].kernels = kernels[name]
    return dict(sorted(outcomes.items()))


def _kernels(file, text):
    """Raises for most of what a compile would refuse, at a small part of its cost."""
    file.write_text(text)
    rows = inspection.rows(file, Options(targets.resolve("cpu"), v1_scales=V1_SCALES))
    if refused := [row["reason"] for row in rows if row["verdict"] != "valid"]:
        raise scaledmm.UnsupportedProgramError(*refused)
    return tuple(row["kernel"] for row in rows)
