import iree.compiler
import iree.runtime
import numpy as np

from scaledmm import targets
from scaledmm.ir import control, vectors
from scaledmm.ir.bindings import mlir, new_context
from scaledmm.ir.dispatch import dispatch
from scaledmm.ir.program import Program
from scaledmm.ir.types import I8, I32, tensor


def run(body, words, count):
    """`body(input, output)` as a dispatch of one workgroup."""
    program = Program(mlir.Module.create(mlir.Location.unknown(new_context())))
    with program.editing(), mlir.InsertionPoint(program.module.body):
        types = [tensor(words.shape, I32)]
        control.function("main", types, lambda x: dispatch("body", [1], [], [x], [([count], I32)], body), public=True)
    module = iree.compiler.compile_str(program.text(generic=True), extra_args=targets.resolve("cpu").iree_flags)
    return iree.runtime.load_vm_flatbuffer(module, driver="local-sync").main(words).to_host()


def test_transpose():
    def body(source, result):
        result.store(0, vectors.concatenate(vectors.transpose(vectors.split(source.load(0, 64), 8))))

    words = np.arange(64, dtype=np.int32)
    assert run(body, words, 64).tolist() == words.reshape(8, 8).T.ravel().tolist()


def test_reinterpret_is_right_where_iree_miscompiles_bitcast():
    def body(source, result):
        words = source.load(0, 2)
        result.store(0, vectors.reinterpret(words, I8).to(I32, signed=True))
        result.store(8, words.bitcast(I8).to(I32, signed=True))

    values = np.arange(-4, 4, dtype=np.int8)
    ours, upstream = run(body, values.view(np.int32), 16).reshape(2, 8).tolist()
    assert ours == values.tolist()
    assert upstream != values.tolist(), "IREE is mended: `reinterpret` can go"
