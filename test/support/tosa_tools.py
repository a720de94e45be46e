"""Arm's TOSA tools, as oracles: the validator, and the reference model."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

NUMPY = {
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    "f6E2M3FN": ml_dtypes.float6_e2m3fn,
    "f6E3M2FN": ml_dtypes.float6_e3m2fn,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "!tosa.mxint8": np.int8,
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
}


def _run(tool, *arguments, text=None):
    command = [Path(sys.executable).with_name(tool), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{tool}: {done.stdout[-1000:]}{done.stderr[:2000]}"
    return done.stdout


def validate(text):
    """Holds a module to the target that it names."""
    _run("tosa-opt", "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null", text=text)


def run_reference_model(text, inputs, outputs):
    """The bytes of each of the `outputs` results. Inputs have their NumPy types, but FP4 is packed in uint8."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _run("tosa-translate", "--serialize", "-o", folder / "graph.tosa", text=text)
        for index, array in enumerate(inputs):
            np.save(folder / f"in{index}.npy", array.view(np.uint8) if array.dtype == NUMPY["f8E5M2"] else array)
        description = {
            "tosa_file": "graph.tosa",
            "ifm_name": [f"TosaInput_{index}" for index in range(len(inputs))],
            "ifm_file": [f"in{index}.npy" for index in range(len(inputs))],
            "ofm_name": [f"TosaOutput_{index}" for index in range(outputs)],
            "ofm_file": [f"out{index}.npy" for index in range(outputs)],
        }
        (folder / "desc.json").write_text(json.dumps(description))
        _run("tosa_reference_model", "--test_desc", folder / "desc.json")
        return [_payload((folder / file).read_bytes()) for file in description["ofm_file"]]


def _payload(npy):
    """NumPy cannot load the low-precision types that the header names."""
    return np.frombuffer(npy, np.uint8, offset=10 + int.from_bytes(npy[8:10], "little")).copy()


def argument_types(text):
    """The shape and the element type of each argument, as the notes of an emitted module give them."""
    found = re.findall(r"^// +[Aa]rgument \d+, tensor<((?:[\d?]+x)*)(.*?)>[,:] ", text, re.MULTILINE)
    return [([int(size) if size != "?" else -1 for size in sizes.split("x")[:-1]], element) for sizes, element in found]
