"""Arm's TOSA tools, as oracles: the validator, and the reference model."""

import re
import subprocess

import ml_dtypes
import numpy as np
from torch.utils import _pytree as pytree

from scaledmm import targets
from scaledmm.comparison import arm
from scaledmm.core.options import Options
from scaledmm.driver import emitting
from scaledmm.exporter import reference_model
from scaledmm.importer.graphs.editing import outputs_of
from scaledmm.importer.tosa import arm_tools

run_reference_model = reference_model.run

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
    "i1": np.bool_,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}


def validate(text):
    """Holds a module to the target that it names."""
    command = [arm_tools.find("tosa-opt"), "--tosa-validate=strict-op-spec-alignment", "-o", "/dev/null"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[:2000]


def in_arms_model(trace, tree, state=None):
    """The program as a function, which runs what `--emit tosa` writes. Its results have the structure `tree`."""
    text = emitting.to_tosa(trace, Options(targets.resolve("cpu"))).text
    types = [node.meta["val"].dtype for node in outputs_of(trace.graph)]
    return lambda *inputs: tree.unflatten(arm.results(text, pytree.tree_leaves(inputs), types, state))


def argument_types(text):
    """The shape and the element type of each argument, as the notes of an emitted module give them."""
    found = re.findall(r"^// +[Aa]rgument \d+, tensor<((?:[\d?]+x)*)(.*?)>[,:] ", text, re.MULTILINE)
    return [([int(size) if size != "?" else -1 for size in sizes.split("x")[:-1]], element) for sizes, element in found]
