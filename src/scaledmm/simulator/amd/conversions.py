"""The vector instructions that convert between number formats, or work on pairs of narrow numbers."""

import functools
import itertools

import numpy as np

from scaledmm.simulator import formats
from scaledmm.simulator.amd import numbers
from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.amd.operations import define
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import TYPES, Waves, unsigned
from scaledmm.simulator.memory import Array


def narrow_format(waves: Waves, name: str) -> str:
    """What an instruction means by fp8, bf8 or fp4. On gfx942 they are the fnuz types."""
    suffix = "fnuz" if waves.arch == "gfx942" else ""
    return {"fp8": f"e4m3{suffix}", "bf8": f"e5m2{suffix}", "fp4": "e2m1"}.get(name, name)


def _pack_as(type: str, low: Array, high: Array) -> Array:
    return numbers.pack(low.astype(TYPES[type]), high.astype(TYPES[type]))


def _half_toward_zero(a: Array) -> Array:
    nearest = a.astype(np.float16)
    return (unsigned(nearest) - (np.abs(nearest) > np.abs(a))).view(np.float16)


def _dot(format: str, a: Array, b: Array, total: Array) -> Array:
    products = formats.unpack(a[..., None], format) * formats.unpack(b[..., None], format)
    return products.sum(-1) + numbers.wide(total)


for real, other in itertools.product(("f16", "f32", "f64"), ("f16", "bf16", "f32", "f64", "i16", "u16", "i32", "u32")):
    define(f"cvt_{real}_{other}", real, other, lambda a: a)
    if "f" not in other:
        define(f"cvt_{other}_{real}", other, real, functools.partial(numbers.saturated, dtype=TYPES[other]))
for byte in range(4):
    define(f"cvt_f32_ubyte{byte}", "f32", "u32", lambda a, byte=byte: a >> 8 * byte & 255)
for sign in "ui":
    define(f"cvt_{sign}32_{sign}16", f"{sign}32", f"{sign}16", lambda a: a)
for half in ("f16", "bf16"):
    dot = functools.partial(_dot, half)
    define(f"cvt_pk_{half}_f32", "b32", "f32", functools.partial(_pack_as, half))
    define(f"dot2_f32_{half}", "f32", "b32 b32 f32", dot)
    define(f"dot2acc_f32_{half}", "f32", "b32 b32 f32", dot, accumulates=True)
    define(f"dot2_{half}_{half}", half, f"b32 b32 {half}", dot)
define("cvt_hi_f32_f16", "f32", "b32", lambda a: formats.decode(a >> 16, "f16"))
define("cvt_pk_rtz_f16_f32", "b32", "f32", lambda a, b: numbers.pack(_half_toward_zero(a), _half_toward_zero(b)))
define("pack_b32_f16", "b32", "f16", numbers.pack)
for name in ("cvt_flr_i32_f32", "cvt_floor_i32_f32"):
    define(name, "i32", "f32", lambda a: numbers.saturated(np.floor(a), np.int32))

SUBWORDS = {"DWORD": None, "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}


@rule(r"v_cvt_(pk_)?f32_(fp8|bf8)")
def widen_8_bits(waves: Waves, instruction: Instruction, pair: str | None, name: str) -> None:
    destination, source = instruction.operands
    field = SUBWORDS[instruction.modifier("src0_sel", "DWORD")]
    if pair:
        codes = waves.read(source, "b16", instruction.modifier("op_sel", [0])[0], field)
    else:
        codes = (waves.read(source, "b32", field=field) >> 8 * instruction.modifier("byte_sel", 0)).astype(np.uint8)
    waves.write_bytes(destination, formats.unpack(codes[..., None], narrow_format(waves, name)).astype(np.float32))


@rule(r"v_cvt_pk_(fp8|bf8)_f32")
def narrow_to_8_bits(waves: Waves, instruction: Instruction, name: str) -> None:
    destination, *sources = instruction.operands
    codes = [formats.encode(waves.read(source, "f32"), narrow_format(waves, name)) for source in sources]
    high = instruction.modifier("op_sel", [0])[-1] or destination.high
    waves.write_field(destination, numbers.pack(*codes), 16 * high, 16)


@rule(r"v_cvt_scalef32_pk_(f32|f16|bf16)_(fp8|bf8|fp4)")
def widen_and_scale(waves: Waves, instruction: Instruction, type: str, name: str) -> None:
    """Only the exponent of the scale counts."""
    destination, source, scale = instruction.operands
    format, select = narrow_format(waves, name), instruction.modifier("op_sel", [0, 0])
    size, pair = formats.bits(format), select[0] + 2 * select[1]
    codes = waves.read(source, "b32")[..., None] >> np.array([2 * size * pair, 2 * size * pair + size], "u4")
    factor = formats.decode(waves.read(scale, "b32") >> 23, "e8m0")[..., None]
    waves.write_bytes(destination, (formats.decode(codes, format) * factor).astype(TYPES[type]))
