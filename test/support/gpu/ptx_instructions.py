"""What PTX's instructions do. A register holds raw bits, which each instruction reads as its own type."""

import operator
import re

import ml_dtypes
import numpy as np

WARP = 32
_TYPES = {
    "pred": bool,
    **{f"{kind}{bits}": f"{'i' if kind == 's' else 'u'}{bits // 8}" for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": "f2", "f32": "f4", "f64": "f8", "bf16": ml_dtypes.bfloat16},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}


def typed(bits, type):
    """A type such as f32x2 gives a pair for each thread."""
    dtype = np.dtype(_TYPES[type.removesuffix("x2")])
    if type.endswith("x2"):
        return bits.astype(f"u{2 * dtype.itemsize}").view(dtype).reshape(-1, 2)
    return bits & 1 != 0 if type == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)


def bits_of(values):
    """Signed integers are extended with their sign, as PTX's loads and conversions do."""
    if values.ndim == 2:
        values = values.view(f"u{2 * values.itemsize}")[:, 0]
    return (values if values.dtype.kind == "i" else values.view(f"u{values.itemsize}")).astype(np.uint64)


def execute(machine, opcode, operands):
    name, type = opcode[0], opcode[-1]
    if name in _SPECIAL:
        _SPECIAL[name](machine, opcode, *operands)
    else:
        machine.write(operands[0], _PLAIN[name](*(machine.read(operand, type) for operand in operands[1:])))


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_PLAIN = {
    "add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": np.abs, "div": _divide, "rem": np.fmod,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "fma": lambda a, b, c: (a.astype("f8") * b + c).astype(a.dtype), "rcp": np.reciprocal, "sqrt": np.sqrt,
    "ex2": np.exp2, "lg2": np.log2, "copysign": lambda sign, value: np.copysign(value, sign),
}  # fmt: skip


def _extreme(machine, opcode, result, a, b):
    functions = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[opcode[0]]
    machine.write(result, functions["NaN" in opcode](machine.read(a, opcode[-1]), machine.read(b, opcode[-1])))


def _multiply(machine, opcode, result, a, b, addend="0"):
    type = opcode[-1]
    a, b = machine.read(a, type), machine.read(b, type)
    if "wide" in opcode:
        type = f"{type[0]}{2 * int(type[1:])}"
        a = a.astype(_TYPES[type])
    product = (a.astype(object) * b >> 8 * a.itemsize).astype(a.dtype) if "hi" in opcode else a * b
    machine.write(result, product + machine.read(addend, type) if opcode[0] == "mad" else product)


def _shift(machine, opcode, result, value, count):
    value = machine.read(value, opcode[-1])
    count = np.minimum(machine.read(count, "u32"), 64).astype(value.dtype)
    machine.write(result, value << count if opcode[0] == "shl" else value >> count)


def _funnel_shift(machine, opcode, result, low, high, count):
    both, count = _joined(machine, (low, high), 32), machine.read(count, "u32")
    count = count % 32 if "wrap" in opcode else np.minimum(count, 32)
    machine.write(result, (both << count >> 32 if "l" in opcode else both >> count).astype("u4"))


def _bit_field(machine, opcode, result, value, start, length):
    value = machine.read(value, opcode[-1])
    spare = 8 * value.itemsize - machine.read(length, "u32").astype(value.dtype)
    machine.write(result, value >> machine.read(start, "u32").astype(value.dtype) << spare >> spare)


def _permute(machine, opcode, result, low, high, selectors):
    assert opcode == ("prmt", "b32")
    source = _joined(machine, (low, high), 32).view("u1").reshape(-1, 8)
    nibbles = machine.read(selectors, "u32")[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(source, nibbles & 7, axis=1)
    machine.write(result, np.where(nibbles & 8, (chosen >> 7) * np.uint8(255), chosen).view("u4")[:, 0])


def _joined(machine, parts, bits):
    return sum(bits_of(machine.read(part, f"b{bits}")) << np.uint64(bits * i) for i, part in enumerate(parts))


def _move(machine, opcode, result, source):
    type = opcode[-1]
    if isinstance(source, tuple):
        machine.write(result, _joined(machine, source, int(type[1:]) // len(source)))
    elif isinstance(result, tuple):
        parts = machine.read(source, type).view(f"u{int(type[1:]) // 8 // len(result)}").reshape(-1, len(result))
        for register, part in zip(result, parts.T, strict=True):
            machine.write(register, part)
    else:
        machine.write(result, machine.read(source, type))


_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rn": lambda value: value}


def _convert(machine, opcode, result, *sources):
    *modifiers, to, source_type = opcode[1:]
    values = [machine.read(source, source_type) for source in reversed(sources)]
    for modifier in modifiers:
        values = [_ROUNDINGS[modifier](value) for value in values]
    converted = np.stack([value.astype(_TYPES[to.removesuffix("x2")]) for value in values], axis=1)
    machine.write(result, converted if to.endswith("x2") else converted[:, 0])


def _compare(machine, opcode, result, a, b, other=None):
    relation, a, b = opcode[1], machine.read(a, opcode[-1]), machine.read(b, opcode[-1])
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        holds = unordered == (relation == "nan")
    else:
        holds = np.where(unordered, relation.endswith("u"), getattr(operator, relation[:2])(a, b))
    machine.write(result, _PLAIN[opcode[2]](holds, machine.read(other, "pred")) if other else holds)


def _select(machine, opcode, result, a, b, condition):
    a, b = machine.read(a, opcode[-1]), machine.read(b, opcode[-1])
    machine.write(result, np.where(machine.read(condition, "pred"), a, b))


def _load(machine, opcode, results, address):
    results, type = results if isinstance(results, tuple) else (results,), opcode[-1]
    if opcode[1].startswith("param"):
        machine.write(results[0], machine.read(str(machine.arguments[address.strip("[]")]), type))
        return
    values = np.zeros((machine.count, len(results)), _TYPES[type])
    places = machine.places(opcode[1], address, values[0].nbytes)
    values[machine.active] = machine.memories[opcode[1]].data[places].view(values.dtype)
    for register, column in zip(results, values.T, strict=True):
        machine.write(register, column)


def _store(machine, opcode, address, sources):
    sources = sources if isinstance(sources, tuple) else (sources,)
    values = np.stack([machine.read(source, opcode[-1]) for source in sources], axis=1)[machine.active]
    machine.memories[opcode[1]].data[machine.places(opcode[1], address, values[0].nbytes)] = values.view("u1")


def _shuffle(machine, opcode, results, value, lanes, limits, members):
    thread, lanes, limits = np.arange(machine.count), machine.read(lanes, "s32") & 31, machine.read(limits, "s32")
    lane, segment = thread % WARP, limits >> 8 & 31
    source = {"bfly": lane ^ lanes, "idx": lane & segment | lanes & ~segment, "down": lane + lanes}[opcode[2]]
    valid = source <= (lane & segment | limits & 31 & ~segment)
    result, _, flag = results.partition("|")
    machine.write(result, machine.read(value, "b32")[thread - lane + np.where(valid, source, lane)])
    machine.write(flag or "_", valid)


def _matrix_multiply(machine, opcode, d, a, b, c):
    """The fragments of m16n8k16 and m16n8k32. Lane 4g + t holds row g, and the t-th run of values of each register."""
    assert re.fullmatch(r"mma\.sync\.aligned\.m16n8k(16|32)\.row\.col\.f32\.\w+\.\w+\.f32", ".".join(opcode))

    def blocks(registers, type):
        words = [machine.read(register, "b32") for register in registers]
        return [word.view(_TYPES[type]).astype("f8").reshape(machine.count // WARP, 8, -1) for word in words]

    (a0, a1, a2, a3), (b0, b1) = blocks(a, opcode[-3]), blocks(b, opcode[-2])
    product = np.einsum("wmk,wnk->wmn", np.block([[a0, a2], [a1, a3]]), np.block([b0, b1]))
    fragments = product.reshape(-1, 2, WARP, 2).transpose(1, 3, 0, 2).reshape(4, -1)
    totals = [fragment + machine.read(addend, "f32") for fragment, addend in zip(fragments, c, strict=True)]
    for register, total in zip(d, totals, strict=True):
        machine.write(register, total.astype("f4"))


def _barrier(machine, opcode, *operands):
    """The machine has already waited for the whole block."""


_SPECIAL = {
    "mul": _multiply, "mad": _multiply, "min": _extreme, "max": _extreme, "shl": _shift, "shr": _shift,
    "shf": _funnel_shift, "bfe": _bit_field, "prmt": _permute, "mov": _move, "cvt": _convert, "setp": _compare,
    "selp": _select, "ld": _load, "st": _store, "shfl": _shuffle, "mma": _matrix_multiply,
    "bar": _barrier, "barrier": _barrier,
}  # fmt: skip
