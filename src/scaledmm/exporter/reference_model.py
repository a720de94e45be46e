"""Runs TOSA in Arm's reference model, which is the specification's own implementation."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from scaledmm.core.weights import Array
from scaledmm.exporter.control_flow import isolate_regions
from scaledmm.importer.dialect import tosa_spellings
from scaledmm.importer.tosa import arm_tools
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir, new_context, run_passes, within
from scaledmm.ir.program import Program
from scaledmm.ir.variables import DECLARE

_FROM_FILES = "--initialize_variable_tensor_from_numpy"


def run(text: str, inputs: Sequence[Array], outputs: int, state: Path | None = None) -> list[Array]:
    """The bytes of each of the `outputs` results. Inputs have their NumPy types, but FP4 is packed in uint8.

    The variables are kept in the folder `state`, from which a later run goes on, even one of another function.
    """
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as name:
        folder = Path(name)
        arm_tools.call("tosa-translate", "--serialize", "-o", folder / "graph.tosa", text=text)
        for index, array in enumerate(inputs):
            np.save(folder / f"in{index}.npy", array.view(np.uint8) if array.dtype == ml_dtypes.float8_e5m2 else array)
        results = [f"out{index}.npy" for index in range(outputs)]
        variables = [f"Variable_{index}" for index in range(text.count(f'"{DECLARE}"'))]
        files = [(state or folder).absolute() / f"{variable}.npy" for variable in variables]
        goes_on = any(file.exists() for file in files)
        description = {
            "tosa_file": "graph.tosa",
            "ifm_name": [f"TosaInput_{index}" for index in range(len(inputs))],
            "ifm_file": [f"in{index}.npy" for index in range(len(inputs))],
            "ofm_name": [f"TosaOutput_{index}" for index in range(outputs)],
            "ofm_file": results,
            "variable_name": variables,
            "variable_file": list(map(str, files)),
        }
        (folder / "desc.json").write_text(json.dumps(description))
        arm_tools.call("tosa_reference_model", "--test_desc", folder / "desc.json", f"{_FROM_FILES}={goes_on:d}")
        return [_payload((folder / file).read_bytes()) for file in results]


def _payload(npy: bytes) -> Array:
    """NumPy cannot load the low-precision types that the header names."""
    return np.frombuffer(npy, np.uint8, offset=10 + int.from_bytes(npy[8:10], "little")).copy()


def at_sizes(text: str, shapes: Sequence[Sequence[int]]) -> tuple[str, list[list[int]]]:
    """The module for inputs of these shapes, and the shapes of its results. The model takes only static sizes."""
    given = ",".join(f"arg{index}:{'x'.join(map(str, shape))}" for index, shape in enumerate(shapes) if shape)
    inference = "tosa-infer-shapes{fold-shape-expressions convert-function-boundaries}"
    with within(new_context()):
        module = mlir.Module.parse(tosa_spellings.in_older_tosa(text))
        if given:
            run_passes(module, f"func.func(tosa-experimental-input-shape{{args={given}}},{inference})")
        isolate_regions(program := Program(module))  # the inference moves their constants out
        (function,) = program.definitions().values()
        return program.text(generic=True), [type.shape for type in control.type_of(function).results]
