"""Loads, stores and atomics: of device memory, of a workgroup's LDS, and of a lane's scratch memory."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from scaledmm.simulator.amd import counters
from scaledmm.simulator.amd.assembly import M0, Instruction, Operand
from scaledmm.simulator.amd.numbers import wide
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import Array, Functions, KernelFaultError, Memory
from scaledmm.simulator.races.order import Queue

_ADDS_THREAD_ID = 1 << 23
SCRATCH_DESCRIPTOR = (0, 0, 0, _ADDS_THREAD_ID)  # gfx90a reaches scratch memory through a buffer
_DATA = r"([bui])(8|16|32|64|96|128)(_d16(?:_hi)?)?"


class _Place(Protocol):
    def load(self, addresses: Array, size: int, active: Array, /) -> Array: ...

    def store(self, addresses: Array, data: Array, active: Array, /) -> None: ...


@dataclass(frozen=True)
class AddressSpace:
    """Device memory, and the read-only regions that a launch adds: its code and its arguments."""

    device: Memory
    constants: list

    def load(self, addresses: Array, size: int, active: Array) -> Array:
        first = int(addresses.flat[active.argmax()])
        region = next((region for region in self.constants if 0 <= first - region.base < len(region.data)), self.device)
        return region.load(addresses, size, active)

    def store(self, addresses: Array, data: Array, active: Array) -> None:
        self.device.store(addresses, data, active)


class _Scratch:
    def __init__(self, waves: Waves) -> None:
        self._waves = waves

    def load(self, addresses: Array, size: int, active: Array) -> Array:
        return self._waves.scratch.load(self._waves.thread, addresses, size, active)

    def store(self, addresses: Array, data: Array, active: Array) -> None:
        self._waves.scratch.store(self._waves.thread, addresses, data, active)


class _Lds:
    """As an operation of this queue sees it. A wave's lanes run in step, so they count as one thread."""

    def __init__(self, waves: Waves, queue: Queue = counters.LDS) -> None:
        self._memory, self._who = waves.lds, (queue, waves.wave, 0 * waves.wave)

    def load(self, addresses: Array, size: int, active: Array) -> Array:
        return self._memory.read(*self._who, np.broadcast_to(addresses, active.shape), size, active)

    def store(self, addresses: Array, data: Array, active: Array) -> None:
        self._memory.write(*self._who, np.broadcast_to(addresses, active.shape), data, active)


class _Buffer:
    """The hardware checks each word against the buffer's size: past it, loads give 0 and stores are dropped."""

    def __init__(self, memory: Memory, base: Array, size: Array) -> None:
        self._memory, self._base, self._size = memory, base, size

    def _words(self, offsets: Array, size: int, active: Array) -> tuple[Array, int, Array]:
        if (offsets + size <= self._size).all():
            return self._base + offsets, size, active
        step = min(size, 4)
        starts = offsets[..., None] + np.arange(0, size, step)
        return self._base[..., None] + starts, step, active[..., None] & (starts + step <= self._size[..., None])

    def load(self, offsets: Array, size: int, active: Array) -> Array:
        return self._memory.load(*self._words(offsets, size, active)).reshape(*active.shape, size)

    def store(self, offsets: Array, data: Array, active: Array) -> None:
        addresses, step, inside = self._words(offsets, data.shape[-1], active)
        self._memory.store(addresses, data.reshape(*inside.shape, step), inside)


def _load(
    waves: Waves, register: Operand, memory: _Place, addresses: Array, kind: str, bits: str, half: str | None
) -> None:
    data = memory.load(addresses, int(bits) // 8, waves.active)
    if data.shape[-1] >= 4:
        return waves.write_bytes(register, data)
    values = data.view(f"{'i' if kind == 'i' else 'u'}{data.shape[-1]}")[..., 0].astype(np.uint32)
    shift = 16 * (half == "_d16_hi" or register.high)
    if half and waves.rdna:
        return waves.write_field(register, values, shift, 16)
    # With error correction, which CDNA's registers have, a load of one half clears the other.
    return waves.write(register, (values & 0xFFFF) << shift if half else values)


def _store(
    waves: Waves, register: Operand, memory: _Place, addresses: Array, kind: str, bits: str, half: str | None
) -> None:
    first = 2 * (half == "_d16_hi" or register.high)
    memory.store(addresses, waves.read_bytes(register)[..., first : first + int(bits) // 8], waves.active)


_MOVES = {"load": _load, "store": _store}


def _load_to_lds(waves: Waves, instruction: Instruction, memory: _Place, addresses: Array, bits: str) -> None:
    """Each lane's data goes to its own slot, from the address in M0 on."""
    size = int(bits) // 8
    if size not in (4, 16):
        raise KernelFaultError("a load to LDS of this size is unknown")
    start = wide(waves.read(Operand("s", M0), "u32") & 0x3FFFF) + instruction.modifier("offset", 0)
    _Lds(waves, counters.LOADS).store(
        start + size * waves.lane, memory.load(addresses, size, waves.active), waves.active
    )


def _sum(waves: Waves, instruction: Instruction, *operands: Operand) -> Array:
    """Of 64-bit registers, unsigned 32-bit registers, and the instruction's offset."""
    parts = (wide(waves.read(operand, "u64")) for operand in operands)
    return sum(parts, np.zeros(waves.shape, np.int64)) + instruction.modifier("offset", 0)


@rule(r"s_load_([bui])(\d+)")
def scalar_load(waves: Waves, instruction: Instruction, kind: str, bits: str) -> None:
    destination, base, offset = instruction.operands
    size, offset = int(bits) // 8, waves.read(offset, "u32" if offset.file else "i32")
    address = waves.read(base, "i64") + offset + instruction.modifier("offset", 0)
    data = waves.memory.load(address & -min(size, 4), size, waves.running)
    waves.write_bytes(destination, data if size >= 4 else data.view(f"{kind}{size}").astype(np.uint32))


@rule(rf"(global|flat|scratch)_(load|store)_{_DATA}")
def flat_access(waves: Waves, instruction: Instruction, segment: str, action: str, *data: Any) -> None:
    first, second, *base = instruction.operands
    register, address = (first, second) if action == "load" else (second, first)
    addresses = _sum(waves, instruction, address, *base)
    memory, addresses = (_Scratch(waves), addresses % 2**32) if segment == "scratch" else (waves.memory, addresses)
    _MOVES[action](waves, register, memory, addresses, *data)


@rule(r"global_load_lds_b(\d+)")
def global_load_to_lds(waves: Waves, instruction: Instruction, bits: str) -> None:
    _load_to_lds(waves, instruction, waves.memory, _sum(waves, instruction, *instruction.operands), bits)


@rule(rf"buffer_(load|store)_{_DATA}")
def buffer_access(waves: Waves, instruction: Instruction, action: str, kind: str, bits: str, half: str | None) -> None:
    *register, lane_offset, descriptor, wave_offset = instruction.operands
    low, high, size, flags = wide(waves.scalars[descriptor.first : descriptor.first + 4])
    offsets = _sum(waves, instruction, *[lane_offset] * bool(instruction.modifier("offen"))) % 2**32
    wave_offset = waves.read(wave_offset, "u32")
    if (flags & _ADDS_THREAD_ID)[waves.running].any():
        memory, offsets = _Scratch(waves), offsets + wave_offset // waves.width
    else:
        memory, offsets = _Buffer(waves.memory, low | (high & 0xFFFF) << 32, size), offsets + wave_offset
    if instruction.modifier("lds"):
        _load_to_lds(waves, instruction, memory, offsets, bits)
    else:
        _MOVES[action](waves, register[0], memory, offsets, kind, bits, half)


@rule(rf"ds_(load|store)_{_DATA}")
def lds_access(waves: Waves, instruction: Instruction, action: str, *data: Any) -> None:
    register, address = instruction.operands[:: 1 if action == "load" else -1]
    _MOVES[action](waves, register, _Lds(waves), _sum(waves, instruction, address) % 2**32, *data)


@rule(r"ds_(load|store)2(st64)?_b(32|64)")
def two_lds_accesses(waves: Waves, instruction: Instruction, action: str, strided: str | None, bits: str) -> None:
    first, *rest = instruction.operands
    words = int(bits) // 32
    if action == "load":
        address, registers = rest[0], [Operand("v", first.first + n * words, words) for n in (0, 1)]
    else:
        address, registers = first, rest
    start, step = wide(waves.read(address, "u32")), 4 * words * (64 if strided else 1)
    for n, register in enumerate(registers):
        addresses = (start + step * instruction.modifier(f"offset{n}", 0)) % 2**32
        _MOVES[action](waves, register, _Lds(waves), addresses, "b", bits, None)


@rule(r"ds_load_b64_tr_b(8|16)")
def transposing_lds_load(waves: Waves, instruction: Instruction, bits: str) -> None:
    """The 128 bytes that a row of lanes loads are a matrix with 16 columns, and each lane gets one column."""
    register, address = instruction.operands
    data = _Lds(waves).load(_sum(waves, instruction, address) % 2**32, 8, waves.active).view(f"u{int(bits) // 8}")
    waves.write_bytes(register, data.reshape(len(data), 4, -1, 16).swapaxes(2, 3).reshape(data.shape))


_ATOMICS: Functions = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, new: new,
    "cmpswap": lambda old, new, expected: np.where(old == expected, new, old),
    **{f"{sign}{name}": function for sign in ("", "s", "u") for name, function in (("min", np.fmin), ("max", np.fmax))},
}


@rule(rf"global_atomic_({'|'.join(_ATOMICS)})(?:_([buif]32))?")
def atomic(waves: Waves, instruction: Instruction, name: str, type: str | None) -> None:
    *old, address, data, base = instruction.operands
    read = functools.partial(waves.read, type=type or ("i32" if name in ("smin", "smax") else "u32"))
    operands = [read(Operand("v", data.first + n)) for n in range(data.count)]
    found = waves.memory.device.update(_sum(waves, instruction, address, base), _ATOMICS[name], operands, waves.active)
    for register in old:
        waves.write(register, found)
