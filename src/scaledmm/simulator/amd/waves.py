"""The state of some workgroups' waves. A vector value is shaped [waves, lanes], and a scalar one [waves, 1]."""

from typing import Any

import numpy as np

from scaledmm.simulator.amd.assembly import EXEC, Operand
from scaledmm.simulator.amd.code_objects import Kernel
from scaledmm.simulator.formats import FORMATS
from scaledmm.simulator.memory import Array, PrivateMemories
from scaledmm.simulator.races.barriers import Barrier
from scaledmm.simulator.races.order import Order
from scaledmm.simulator.races.registers import RegistersInFlight
from scaledmm.simulator.races.shadow import SharedMemory

TYPES = {f"{kind}{size}": np.dtype(f"{kind}{size // 8}") for kind in "uif" for size in (16, 32, 64)}
TYPES |= {f"b{size}": TYPES[f"u{size}"] for size in (16, 32, 64)} | {"bf16": np.dtype(FORMATS["bf16"])}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_UNWRITTEN = 0x7FC07FFF  # a NaN in every format, and a stray address
_SCALAR_REGISTERS, _VECTOR_REGISTERS = 128, 512


def unsigned(values: Array) -> Array:
    return values.view(_UNSIGNED[values.itemsize])


class Waves:
    """Each wave has its own program counter. An instruction changes only the waves that are `running`."""

    def __init__(self, kernel: Kernel, groups: int, waves_per_group: int, lds_bytes: int, memory: Any) -> None:
        count, self.width = groups * waves_per_group, kernel.metadata[".wavefront_size"]
        self.arch, self.rdna, self.memory = kernel.code.arch, kernel.code.rdna, memory
        self.shape, self.lane = (count, self.width), np.arange(self.width)
        self.wave = np.arange(count)[:, None]
        self.group, self.thread = self.wave // waves_per_group, self.wave * self.width + self.lane
        self.order = Order(groups, waves_per_group)
        self.barrier, self.in_flight = Barrier(self.order), RegistersInFlight(self.order)
        self.lds = SharedMemory(self.order, lds_bytes, "LDS")
        self.scratch = PrivateMemories(count * self.width, kernel.descriptor.scratch_bytes, "scratch memory")
        self.scalars = np.full((_SCALAR_REGISTERS, count, 1), _UNWRITTEN, np.uint32)
        self.vectors = [np.full(self.shape, _UNWRITTEN, np.uint32)] * _VECTOR_REGISTERS  # replaced, never changed
        self.scc = np.zeros((count, 1), bool)
        self.exec_register = Operand("s", EXEC, self.width // 32)
        self.pc = np.zeros((count, 1), np.int64)  # of a running wave, it is kept only when control flow needs it
        self.waiting, self.ended = np.zeros((2, count, 1), bool)
        self.next_address, self.must_schedule = 0, True
        self.run_only(np.ones((count, 1), bool))

    def run_only(self, running: Array) -> None:
        self.running = running
        self._update_active()

    def _update_active(self) -> None:
        self.active = self.read_mask(self.exec_register) & self.running
        self._all_active = self.active.all()

    def jump(self, addresses: Array | int) -> None:
        self.pc = np.where(self.running, addresses, self.pc)
        self.must_schedule = True

    def bits(self, operand: Operand, type: str) -> Array:
        """The operand's registers as one unsigned number of at least 32 bits. `type` says what a constant means."""
        wide = _UNSIGNED[max(TYPES[type].itemsize, 4)]
        if operand.file is None:
            return np.array([[_constant_bits(operand.value, type) % 256**wide.itemsize]], wide)
        file = self.vectors if operand.file == "v" else self.scalars
        low = file[operand.first].astype(wide, copy=operand.file == "s")
        return low | file[operand.first + 1].astype(wide) << 32 if wide.itemsize > 4 and operand.count > 1 else low

    def read(self, operand: Operand, type: str, high: int = False, field: tuple[int, int] | None = None) -> Array:
        """`field` is a shift and a width in bits. `high` takes the upper half for a 16-bit type."""
        dtype, bits = TYPES[type], self.bits(operand, type)
        if field:
            shift, width = field
            bits = bits << 32 - shift - width
            bits = (bits.view(np.int32) if operand.sign_extended else bits) >> 32 - width
        elif (high or operand.high) and dtype.itemsize == 2:
            bits = bits >> 16
        bits, sign = bits.astype(_UNSIGNED[dtype.itemsize], copy=False), 1 << 8 * dtype.itemsize - 1
        bits = bits & sign - 1 if operand.absolute else bits
        return (bits ^ sign if operand.negated else bits).view(dtype)

    def write(self, operand: Operand, values: Array, lanes: Array | None = None) -> None:
        """Zero-extends what is narrower than the registers. `lanes` takes the place of the active lanes."""
        bits = unsigned(values)
        for n in range(operand.count):
            word = (bits.astype(np.uint64) >> 32 * n if n else bits).astype(np.uint32, copy=False)
            if operand.file == "v":
                self._write_vector(operand.first + n, word, lanes)
            elif operand.file == "s":
                np.copyto(self.scalars[operand.first + n], word, where=self.running)
        if operand.file == "s" and operand.first >= EXEC:
            self._update_active()

    def write_field(self, operand: Operand, values: Array, shift: int, width: int, lanes: Array | None = None) -> None:
        """Keeps the register's other bits."""
        field = np.uint32(2**width - 1 << shift)
        new = unsigned(values).astype(np.uint32) << shift & field
        self.write(operand, self.bits(operand, "b32") & ~field | new, lanes)

    def _write_vector(self, number: int, word: Array, lanes: Array | None) -> None:
        if lanes is None and self._all_active and word.shape == self.shape:
            self.vectors[number] = word
        else:
            self.vectors[number] = np.where(self.active if lanes is None else lanes, word, self.vectors[number])

    def set_scc(self, values: Array) -> None:
        self.scc = np.where(self.running, values, self.scc)

    def read_mask(self, operand: Operand) -> Array:
        """A bit for each lane."""
        bits = self.bits(operand, f"b{self.width}")
        return np.unpackbits(bits.view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, operand: Operand, lanes: Array | bool) -> None:
        """An inactive lane's bit is 0."""
        self.write(operand, np.packbits(lanes & self.active, axis=1, bitorder="little").view(f"u{self.width // 8}"))

    def read_bytes(self, operand: Operand) -> Array:
        """[waves, lanes, bytes] of vector registers."""
        return np.stack(self.vectors[operand.first : operand.first + operand.count], -1).view(np.uint8)

    def write_bytes(self, operand: Operand, data: Array, lanes: Array | None = None) -> None:
        words = np.ascontiguousarray(data).view(np.uint32)
        assert words.shape[-1] == operand.count
        for n in range(operand.count):
            self.write(Operand(operand.file, operand.first + n), np.ascontiguousarray(words[..., n]), lanes)


def _constant_bits(value: int | float, type: str) -> int:
    if isinstance(value, float):
        float_type = type if "f" in type else "f64" if type.endswith("64") else "f32"
        return int(unsigned(np.array([value], TYPES[float_type]))[0])
    is_literal = not -16 <= value <= 64 and value < 2**32  # 32 bits in the instruction stream
    if is_literal and type == "f64":
        return value << 32
    return value - (value >> 31 << 32) if is_literal and type == "i64" and value > 0 else value
