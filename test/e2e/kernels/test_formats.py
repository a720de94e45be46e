"""Every format on every back end, with few rows and many. A new element, format or target joins by existing.

A pair is right against float64, by a tuned kernel or else by the portable one, whose label then gives the reason.
"""

import numpy as np
import pytest
from support.cpu_kernels import ISAS, forced
from support.gpu import simulation
from support.operands import draw_arguments

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.core.weights import Weight
from scaledmm.driver import pipeline
from scaledmm.formats import dtypes, formats
from scaledmm.formats.dtypes import BF16, F32
from scaledmm.formats.operands import Operand
from scaledmm.formats.recipes import BLOCK_1X32
from scaledmm.formats.rules import RULES
from scaledmm.ir import control, dialect
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.program import Program
from scaledmm.ir.types import tensor
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.runtime.artifact import folder
from scaledmm.targets import cpu, gpu

ROWS, N, K = (1, 3, 65), 40, 288  # N ends in part of a panel, and K in part of a chunk and of a block of 128
GPUS = [row.target.name for row in gpu.GPUS if row.units]

RECORDS = {name: row for name, row in vars(formats).items() if isinstance(row, formats.Format)}
_IN_BLOCKS = {f"MX {x}": formats.Format(x, BLOCK_1X32, BLOCK_1X32) for x in dtypes.BY_NAME.values() if x.family}
# One compile each: the records of formats, and every other element type under MX scales.
GROUPS = {"formats": RECORDS, "elements": {name: x for name, x in _IN_BLOCKS.items() if x not in RECORDS.values()}}

_INT8 = RULES[formats.INT8_ACTIVATIONS]
ACTIVATIONS = {
    "alike": lambda row: Operand(row.element, row.activations.scale, row.global_scale),
    "bfloat16": lambda row: Operand(BF16),
    "int8": lambda row: Operand(_INT8.element, _INT8.scale),
}
# Those that must keep a tuned kernel everywhere, beside activations of their own format, and then beside int8.
TUNED = {"FP8_TENSOR", "FP8_ROW", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4", "MXINT8", "MXFP6", "INT8_ROW"}
TUNED_BESIDE_INT8 = {"MXFP4", "NVFP4", "MXINT8", "MXFP6", "INT8_ROW"}
DECODED_ON_GPUS = {"MX float6_e2m3fn", "MX float6_e3m2fn"}


def matmuls_of(group, activations):
    """B is a constant in some, and an argument in the others."""
    found = {}
    for index, (name, row) in enumerate(GROUPS[group].items(), list(ACTIVATIONS).index(activations)):
        b = Operand(row.element, row.scale, row.global_scale, constant=index % 3 > 0)
        found[name] = Matmul(ACTIVATIONS[activations](row), b, None, N, K, F32, BF16 if index % 2 else None)
    return found


def is_weight(matmul, role):
    return matmul.b.constant and role in (Role.B, Role.B_SCALE)


def program_of(matmuls):
    with within(new_context()):
        program = Program(mlir.Module.create())

        def body(*inputs):
            given = iter(inputs)
            return [described(index, matmul, given) for index, matmul in enumerate(matmuls)]

        def described(index, matmul, given):
            arguments = {}
            for (role, argument), array in zip(matmul.arguments.items(), draw_arguments(matmul, 1, N)[0], strict=True):
                if is_weight(matmul, role):
                    program.weights[f"{index}.{role}"] = Weight(argument.dtype, array.shape, lambda array=array: array)
                    arguments[role] = dialect.weight(f"{index}.{role}", tensor(array.shape, argument.dtype))
                else:
                    arguments[role] = next(given)
            return dialect.described(matmul, arguments, tensor((None, N), F32))

        inputs = [x for matmul in matmuls for role, x in matmul.arguments.items() if not is_weight(matmul, role)]
        with mlir.InsertionPoint(program.module.body):
            control.function("main", [tensor(x.shape, x.dtype) for x in inputs], body, public=True)
    return program


def check(matmuls, options, path, run):
    """Returns the label of each format's kernel. `run` calls the model at `path` with each of a list of inputs."""
    pipeline.build(program_of(list(matmuls.values())), options, path)
    calls = dict(zip(matmuls, folder.read(path).manifest.calls, strict=True))
    drawn = [[draw_arguments(matmul, m, N) for matmul in matmuls.values()] for m in ROWS]
    batches = [
        [
            array.view(np.int8) if array.itemsize == 1 else array
            for matmul, (arrays, *_) in zip(matmuls.values(), cases, strict=True)
            for role, array in zip(matmul.arguments, arrays, strict=True)
            if not is_weight(matmul, role)
        ]
        for cases in drawn
    ]
    wrong = [
        (name, len(exact), calls[name]["kernel"])
        for results, cases in zip(run(batches), drawn, strict=True)
        for name, got, (_, exact, magnitude) in zip(matmuls, results, cases, strict=True)
        if not (got.shape == exact.shape and (abs(got - exact) <= bound(calls[name]) * magnitude).all())
    ]
    assert not wrong
    return {name: call["kernel"] for name, call in calls.items()}


def bound(call):
    """A unit whose sums are narrower than float32 states its own."""
    return max(2.0**-18, call["sum_error"])


def on_this_cpu(path):
    return lambda batches: [scaledmm.load(path, threads=1)(*inputs) for inputs in batches]


def assert_tuned_or_explained(labels, activations):
    portable = {name: label for name, label in labels.items() if label.startswith("portable")}
    assert all("no tuned kernel: " in label for label in portable.values()), portable
    assert not portable.keys() & {"alike": TUNED, "int8": TUNED_BESIDE_INT8}.get(activations, set()), portable


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.always("elements-alike")
def test_the_portable_kernel(group, activations, tmp_path):
    options = Options(targets.resolve("cpu"), "portable")
    labels = check(matmuls_of(group, activations), options, tmp_path / "model", on_this_cpu(tmp_path / "model"))
    assert set(labels.values()) == {"portable"}


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("name", ISAS)
@pytest.mark.always("avx2-elements-alike")
def test_each_instruction_set_or_its_twin(name, group, activations, tmp_path):
    is_native = cpu.host_features().issuperset(ISAS[name].needs.split())
    with forced(name if is_native else f"{name} emulated") as target:
        options = Options(targets.resolve(target))
        labels = check(matmuls_of(group, activations), options, tmp_path / "model", on_this_cpu(tmp_path / "model"))
    assert all(label.startswith((f"{name} ", "portable")) for label in labels.values()), labels
    assert_tuned_or_explained(labels, activations)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.always("sm_80-elements-alike")
def test_each_gpu_in_its_interpreter(target, group, activations, tmp_path):
    def run(batches):
        script = "model = scaledmm.load(value[0]); result = [model(*inputs) for inputs in value[1]]"
        return simulation.Machine(target).python(script, (tmp_path / "model", batches))

    labels = check(matmuls_of(group, activations), Options(targets.resolve(target)), tmp_path / "model", run)
    assert_tuned_or_explained(labels, activations)
    if (group, activations) == ("formats", "int8"):
        assert all("bf16" in labels[name] for name in TUNED_BESIDE_INT8), labels
    if (group, activations) == ("elements", "alike"):
        assert all("bf16" in labels[name] for name in DECODED_ON_GPUS), labels
