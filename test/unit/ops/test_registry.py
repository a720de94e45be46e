import pytest
import torch

from scaledmm.formats.dtypes import F32
from scaledmm.formats.operands import Operand
from scaledmm.ir import dialect
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.values import attribute, create
from scaledmm.kernels.catalogue import KERNELS
from scaledmm.lowering.binding.kernels import BINDERS
from scaledmm.ops import registry
from scaledmm.ops.matmul import Matmul


@pytest.mark.parametrize("op", registry.OPS, ids=lambda op: op.name)
def test_every_op_has_kernels_and_a_binder(op):
    assert callable(KERNELS[op].cpu) and callable(BINDERS[op])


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
