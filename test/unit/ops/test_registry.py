import dataclasses

import pytest
import torch

from scaledmm.core.dtypes import F32
from scaledmm.core.lazy import LazyFunction
from scaledmm.core.operands import Operand
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.values import attribute, create
from scaledmm.ops import registry
from scaledmm.ops.matmul import Matmul


@pytest.mark.parametrize("op", registry.OPS, ids=lambda op: op.name)
def test_every_function_that_a_record_names_exists(op):
    values = [*op.kernels.values(), *(getattr(op, field.name) for field in dataclasses.fields(op))]
    functions = [value for value in values if isinstance(value, LazyFunction)]
    assert len(functions) >= 3 and all(callable(function.resolve()) for function in functions)


def test_an_op_is_found_by_any_overload_of_its_torch_ops():
    aten = torch.ops.aten
    found = [registry.of_target(op) for op in (aten._scaled_mm.default, aten._scaled_mm_v2.out, aten.add.Tensor, len)]
    assert found == [registry.MATMUL, registry.MATMUL, None, None]


@pytest.mark.parametrize("fast_accum", [False, True])
def test_a_flag_in_the_ir_means_what_it_says(fast_accum):
    side = {"element": "float32", "constant": False}
    written = {"a": side, "b": side, "k": 4, "result": "float32", "fast_accum": fast_accum}
    with within(new_context()), mlir.InsertionPoint((_module := mlir.Module.create()).body):
        read = dialect.description_of(create(dialect.MATMUL, **{dialect.DESCRIPTION: attribute(written)}))
    assert read == Matmul(Operand(F32), Operand(F32), None, None, 4, F32, fast_accum=fast_accum)
