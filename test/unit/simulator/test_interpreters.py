"""Both interpreters' arithmetic, on Triton's kernels against NumPy, and what the one for AMD must refuse."""

import math

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from support.gpu.triton_kernels import Compiled
from triton.language.extra import libdevice

from scaledmm.simulator.amd import rules
from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.memory import KernelFaultError

ARCHS = ["sm_90", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
COUNT = 512


@triton.jit
def store_rows(out, at, rows):
    for n in tl.static_range(len(rows)):
        tl.store(out + n * 512 + at, rows[n].to(out.dtype.element_ty))


@triton.jit
def integer_arithmetic(x, y, at):
    a, b = tl.load(x + at), tl.load(y + at)
    turns = a * 0
    for _ in range(tl.program_id(0) + 1):  # so that the waves part ways
        turns += b
    return a + b, a - b, a * b, a // b, a % b, a << (b & 7), a >> (b & 7), tl.maximum(a, b), tl.abs(a) ^ ~b, turns


@triton.jit
def integers(x16, y16, x32, y32, x64, y64, out):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    store_rows(out, at, integer_arithmetic(x16, y16, at))
    store_rows(out + 10 * 512, at, integer_arithmetic(x32, y32, at))
    store_rows(out + 20 * 512, at, integer_arithmetic(x64, y64, at))


def expected_integers(a, b):
    rest, turns = np.fmod(a, b), np.where(np.arange(COUNT) < 256, b, b + b)
    shifts = a << (b & 7), a >> (b & 7)
    return [a + b, a - b, a * b, (a - rest) // b, rest, *shifts, np.maximum(a, b), abs(a) ^ ~b, turns]


@pytest.mark.parametrize("arch", ARCHS)
def test_integers(arch):
    random, pairs = np.random.default_rng(0), []
    for dtype in (np.int16, np.int32, np.int64):
        a, b = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, COUNT), dtype)
        pairs.append((a, b >> random.integers(0, 8 * b.itemsize - 2, COUNT, dtype) | 1))
    arrays = [*(array for pair in pairs for array in pair), np.zeros((30, COUNT), np.int64)]
    got = Compiled(integers, arch, arrays, {}, num_warps=2).run(arrays, programs=2)[-1]
    np.testing.assert_array_equal(got, [row for pair in pairs for row in expected_integers(*pair)])


@triton.jit
def floats(x, y, exact, close):
    at = tl.arange(0, 512)
    a, b = tl.load(x + at), tl.load(y + at)
    half, other, double = a.to(tl.float16), b.to(tl.float16), a.to(tl.float64)
    store_rows(exact, at, (a - b, a * b, tl.div_rn(a, b), tl.sqrt_rn(tl.abs(a)), tl.floor(a), tl.where(a < b, a, -b)))
    store_rows(exact + 6 * 512, at, (half + other, half * other, a.to(tl.bfloat16), a.to(tl.int32), a.to(tl.int64)))
    store_rows(exact + 11 * 512, at, (double / b, tl.minimum(a, b), tl.max(a) + a * 0, tl.cumsum(a.to(tl.int32))))
    store_rows(close, at, (tl.exp(a), tl.log(tl.abs(a)), tl.sin(a), tl.erf(a), libdevice.tanh(a), tl.exp(double)))


@pytest.mark.parametrize("arch", ARCHS)
def test_floats(arch):
    a, b = np.random.default_rng(0).normal(0, 3, (2, COUNT)).astype(np.float32)
    half, other, double, whole = a.astype(np.float16), b.astype(np.float16), a.astype(float), a.astype(int)
    exact = [a - b, a * b, a / b, np.sqrt(abs(a)), np.floor(a), np.where(a < b, a, -b), half + other, half * other]
    exact += [a.astype(ml_dtypes.bfloat16), whole, whole, double / b, np.minimum(a, b), a.max() + a * 0, whole.cumsum()]
    close = [np.exp(a), np.log(abs(a)), np.sin(a), list(map(math.erf, a)), np.tanh(a), np.exp(double)]
    arrays = [a, b, np.zeros((len(exact), COUNT)), np.zeros((len(close), COUNT))]
    *_, got_exact, got_close = Compiled(floats, arch, arrays, {}, num_warps=2).run(arrays)
    np.testing.assert_array_equal(got_exact, [row.astype(float) for row in exact])
    np.testing.assert_allclose(got_close, close, rtol=2e-6)
    np.testing.assert_allclose(got_close[-1], close[-1], rtol=1e-15)


@triton.jit
def copy(source, target):
    tl.store(target + tl.arange(0, 64), tl.load(source + tl.arange(0, 64)))


@pytest.mark.parametrize("sizes", [(63, 64), (64, 63)])
def test_a_stray_access_is_a_fault(sizes):
    arrays = [np.zeros(size, np.int32) for size in sizes]
    with pytest.raises(KernelFaultError, match="a stray access of 4 bytes"):
        Compiled(copy, "gfx942", arrays, {}, num_warps=1).run(arrays)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("v_lshlrev_b32", "v_qsad_pk_u16_u8"), "instruction v_qsad_pk_u16_u8 is unknown"),
        (lambda text: text.replace(" v0", " src_shared_base"), "operand src_shared_base is unknown"),
        (lambda text: f"{text} idxen", "modifier idxen is unknown"),
    ],
)
def test_what_is_unknown_is_a_fault(change, message, monkeypatch):
    def execute(waves, instruction):
        rules.execute(waves, Instruction(change(instruction.text), instruction.words))

    monkeypatch.setattr("scaledmm.simulator.amd.dispatch.execute", execute)
    arrays = [np.zeros(64, np.int32)] * 2
    with pytest.raises(KernelFaultError, match=message):
        Compiled(copy, "gfx942", arrays, {}, num_warps=1).run(arrays)
