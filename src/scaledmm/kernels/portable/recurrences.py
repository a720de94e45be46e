"""The causal convolution and the delta rule in whole-tensor operations, for any target."""

from __future__ import annotations

from collections.abc import Mapping

from scaledmm.ir import control, tensors
from scaledmm.ir.types import F32, Type
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Kernel
from scaledmm.kernels.portable import slots
from scaledmm.ops.description import Argument
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule


def convolution_kernel(op: CausalConvolution) -> Kernel:
    def build(_: str, given: Mapping[str, Value]) -> list[Value]:
        history = slots.stored(op, given, given["history"], given["x"])

        def convolved(token: Value, channel: Value) -> Value:
            (position, sequence), total = slots.place(op, given, token), as_value(0.0, F32)
            for age in reversed(range(op.window)):
                slot = sequence * op.slots + (position.max(age) - age) % op.slots
                x = codecs.decode(tensors.extract(history, slot, channel), op.dtype)
                weight = codecs.decode(tensors.extract(given["weight"], op.window - 1 - age, channel), op.dtype)
                total = total + select(position >= age, x * weight, 0.0)
            return codecs.encode(total, op.dtype)

        return [tensors.generate(tensors.sizes(given["x"]), Type(op.dtype.storage), convolved), history]

    return Kernel("portable", build, state={"history": Argument(op.dtype, (op.rows * op.slots, op.channels))})


def delta_rule_kernel(op: DeltaRule) -> Kernel:
    """The host steps through the tokens."""

    def build(_: str, given: Mapping[str, Value]) -> list[Value]:
        def step(token: Value, results: Value, matrices: Value) -> list[Value]:
            def by_head(name: str) -> Value:
                shape = [op.heads, op.head_dim]
                return tensors.generate(shape, F32, lambda h, k: tensors.extract(given[name], token, h // op.group, k))

            def decay(h: Value, k: Value, v: Value) -> Value:
                position, sequence = slots.place(op, given, token)
                kept = tensors.extract(matrices, sequence, h, k, v) * tensors.extract(given["decay"], token, h)
                return select(position > 0, kept, 0.0)

            def learn(old: Value, key: Value, recalled: Value, *_: Value) -> Value:
                h, v = tensors.loop_index(0), tensors.loop_index(2)
                error = tensors.extract(given["value"], token, h, v)
                error = error - recalled if op.corrects else error
                return old + key * (tensors.extract(given["beta"], token, h) * error)

            shape, key = [op.heads, op.head_dim, op.value_dim], by_head("key")
            decayed = tensors.generate(shape, F32, decay)
            inputs = [(decayed, "hkv"), (key, "hk"), *([(_recalled(key, decayed), "hv")] if op.corrects else [])]
            state = tensors.generic(inputs, (tensors.empty(shape, F32), "hkv"), learn)
            _, sequence = slots.place(op, given, token)
            return [_with_row(results, token, _recalled(by_head("query"), state)), _with_row(matrices, sequence, state)]

        shape = tensors.sizes(given["value"])
        return control.loop(0, shape[0], 1, step, [tensors.full(shape, 0.0, F32), given["matrices"]])

    return Kernel("portable", build, state=op.state)


def _recalled(key: Value, state: Value) -> Value:
    heads, _, value_dim = tensors.sizes(state)
    result = tensors.full([heads, value_dim], 0.0, F32), "hv"
    return tensors.generic([(key, "hk"), (state, "hkv")], result, lambda k, s, total: total + k * s)


def _with_row(target: Value, index: Value, row: Value) -> Value:
    return tensors.with_rows(target, index, tensors.reshape(row, [1, *tensors.sizes(row)]))
