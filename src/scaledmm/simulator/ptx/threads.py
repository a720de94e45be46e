"""The registers and the memories of the threads of some of a grid's blocks."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError, Memory, PrivateMemories, Shape
from scaledmm.simulator.ptx.rules import WARP
from scaledmm.simulator.ptx.source import Address, Kernel, Registers
from scaledmm.simulator.races.order import AT_ONCE, Order, Queue
from scaledmm.simulator.races.registers import RegistersInFlight
from scaledmm.simulator.races.shadow import WHOLE_WARP, SharedMemory

_MULTIPROCESSORS = 2  # so few that a persistent kernel goes round its loop, even on a small input
# Where each state space lies among generic addresses. Global memory is everywhere else.
WINDOWS, _WINDOW_SIZE = {"shared": 1 << 60, "local": 2 << 60, "const": 3 << 60, "global": 0}, 1 << 60
_State = TypeVar("_State")


def dtype_of(type: str) -> np.dtype:
    """Floats, and pairs of them, are read as their bits."""
    if type == "pred":
        return np.dtype(bool)
    width = int(type.removesuffix("x2").lstrip("busf")) * (2 if type.endswith("x2") else 1)
    return np.dtype(f"{'i' if type[0] == 's' else 'u'}{width // 8}")


_TYPES = [f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)]
_DTYPES = {type: dtype_of(type) for type in (*_TYPES, "pred", "f16", "bf16", "f32", "f64", "f16x2", "bf16x2", "f32x2")}


class Threads:
    def __init__(
        self,
        kernel: Kernel,
        grid: Shape,
        blocks: Array,
        block: Shape,
        shared_bytes: int,
        values: list[int],
        memory: Memory,
    ) -> None:
        self.kernel, self.block_size, self.blocks = kernel, math.prod(block), len(blocks)
        self.count = self.blocks * self.block_size
        self.index = np.arange(self.count)
        self.block, thread = np.divmod(self.index, self.block_size)
        self.lane, self.warp = thread % WARP, thread // WARP
        self.order = Order(self.blocks, math.ceil(self.block_size / WARP))
        self.grid_warp = self.block * self.order.warps_per_block + self.warp  # as `order` numbers them
        self.in_flight, self.ended = RegistersInFlight(self.order), np.zeros(self.count, bool)
        self.arguments = dict(zip(kernel.parameters, values, strict=True))
        self.registers = {"%laneid": self.lane, "%warpid": self.warp, "%nsmid": np.full(self.count, _MULTIPROCESSORS)}
        for name, index, sizes in (("tid", thread, block), ("ctaid", blocks[self.block], grid)):
            for axis, size in zip("xyz", sizes, strict=True):
                index, self.registers[f"%{name}.{axis}"] = np.divmod(index, size)
                self.registers[f"%n{name}.{axis}"] = np.full(self.count, size)
        sizes = {space: len(kernel.images.get(space, b"")) for space in ("shared", "local")}
        self.shared = SharedMemory(self.order, sizes["shared"] + shared_bytes, "shared memory")
        local = PrivateMemories(self.count, sizes["local"], "local memory")
        constants = Memory(np.array(kernel.images.get("const", []), np.uint8), name="constant memory")
        # Each memory, with the arguments that say whose copy is meant.
        self._spaces: dict[str, tuple[Any, ...]] = {"global": (memory,), "const": (constants,)}
        self._spaces |= {"shared": (_Shared(self),), "local": (local, self.index)}
        self._states: dict[object, Any] = {}
        self.begin(np.ones(self.count, bool), True, AT_ONCE)

    def begin(self, active: Array, all_active: bool, queue: Queue) -> None:
        """An instruction."""
        self.active, self.all_active, self.queue = active, all_active, queue
        self._active_warps: Array | None = None

    @property
    def active_warps(self) -> Array:
        if self._active_warps is None:
            self._active_warps = self.warps_of(self.active)
        return self._active_warps

    def warps_of(self, chosen: Array) -> Array:
        """A mask of the warps that have any of the chosen threads."""
        warps = np.zeros(self.order.count, bool)
        warps[self.grid_warp[chosen]] = True
        return warps

    def group(self, size: int) -> Array:
        """The number of each thread's warp or warpgroup."""
        return self.grid_warp - self.warp % math.ceil(size / WARP)

    def read_shared(self, issuers: Array, addresses: Array, size: int) -> Array:
        """For an operation that these threads start for a whole tile. They broadcast against the addresses."""
        return self.shared.read(
            self.queue, self.grid_warp[issuers], np.array(WHOLE_WARP), addresses, size, np.array(True)
        )

    def write_shared(self, issuers: Array, addresses: Array, data: Array) -> None:
        self.shared.write(self.queue, self.grid_warp[issuers], np.array(WHOLE_WARP), addresses, data, np.array(True))

    def state(self, kind: Callable[["Threads"], _State]) -> _State:
        """The one `kind(self)` of this launch, in which a family of instructions keeps what only it knows."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]

    def read(self, operand: str, type: str) -> Array:
        if operand in self.in_flight:
            self.in_flight.check(operand, self.active_warps, False, self.queue)
        bits, dtype = self.registers.get(operand), _DTYPES[type]
        if bits is None:
            if operand.startswith("!"):
                return ~self.read(operand[1:], type)
            bits = self.registers[operand] = np.full(self.count, self._constant(operand) % 2**64, np.uint64)
        return bits if bits.dtype == dtype else bits.astype(dtype)

    def _constant(self, operand: str) -> int:
        if operand in self.kernel.register_types:
            return -1  # never written, so it holds a NaN
        if operand in self.kernel.variables:
            space, address = self.kernel.variables[operand]
            return address + (WINDOWS[space] if space == "const" else 0)
        if operand[:2] in ("0f", "0d"):
            return int(operand[2:], 16)
        try:
            return int(operand.rstrip("U"), 0)
        except ValueError:
            raise KernelFaultError(f"the interpreter does not know the operand {operand}") from None

    def write(self, register: str, values: Array) -> None:
        """A narrower value is extended by its own sign, as loads and conversions do."""
        if register == "_":
            return
        if register in self.in_flight:
            self.in_flight.check(register, self.active_warps, True, self.queue)
        type = self.kernel.register_types[register]
        values = values.astype(_DTYPES[type], copy=False)
        self.registers[register] = (
            values if self.all_active else np.where(self.active, values, self.read(register, type))
        )

    def words(self, registers: Registers, type: str = "b32") -> Array:
        """A vector of registers, as [thread, register]."""
        return np.stack([self.read(register, type) for register in vector(registers)], axis=1)

    def write_words(self, registers: Registers, words: Array) -> None:
        for register, column in zip(vector(registers), words.T, strict=True):
            self.write(register, column)
        if self.queue is not AT_ONCE:
            self.in_flight.claim(vector(registers), self.queue, self.active_warps)

    def address(self, operand: Address, space: str | None) -> Array:
        type = "u32" if space in ("shared", "local") else "s64"
        return (self.read(operand.base, type).astype(np.int64) + operand.offset) % (2**32 if type == "u32" else 2**62)

    def load(self, space: str | None, addresses: Array, size: int, active: Array) -> Array:
        """[thread, byte]. With no `space`, the addresses are generic."""
        parts = [
            memory.load(*owners, at, size, mask)
            for (memory, *owners), at, mask in self._parts(space, addresses, size, active)
        ]
        return sum(parts[1:], parts[0]) if parts else np.zeros((self.count, size), np.uint8)

    def store(self, space: str | None, addresses: Array, data: Array, active: Array) -> None:
        for (memory, *owners), at, mask in self._parts(space, addresses, data.shape[-1], active):
            memory.store(*owners, at, data, mask)

    def update(self, space: str | None, addresses: Array, function: Callable[..., Any], operands: list[Array]) -> Array:
        parts = self._parts(space, addresses, operands[0].itemsize, self.active)
        olds = [memory.update(*owners, at, function, operands, mask) for (memory, *owners), at, mask in parts]
        return sum(olds[1:], olds[0])

    def _parts(
        self, space: str | None, addresses: Array, size: int, active: Array
    ) -> list[tuple[tuple[Any, ...], Array, Array]]:
        if (addresses[active] % size).any():
            raise KernelFaultError(f"an access of {size} bytes is not aligned to its size")
        if space in ("shared", "local"):
            return [(self._spaces[space], addresses, active)]
        windows, offsets = np.divmod(addresses, _WINDOW_SIZE)
        names = WINDOWS if space is None else ("global", "const")
        masks = {name: active & (windows == WINDOWS[name] // _WINDOW_SIZE) for name in names}
        if sum(map(np.count_nonzero, masks.values())) != np.count_nonzero(active):
            raise KernelFaultError(f"a stray access, outside {space} memory")
        return [(self._spaces[name], offsets, mask) for name, mask in masks.items() if mask.any()]


class _Shared:
    """Shared memory, as each thread of the current instruction sees it."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    def load(self, addresses: Array, size: int, active: Array) -> Array:
        threads = self._threads
        return threads.shared.read(threads.queue, threads.grid_warp, threads.lane, addresses, size, active)

    def store(self, addresses: Array, data: Array, active: Array) -> None:
        threads = self._threads
        threads.shared.write(threads.queue, threads.grid_warp, threads.lane, addresses, data, active)

    def update(self, addresses: Array, function: Callable[..., Any], operands: list[Array], active: Array) -> Array:
        """Atomics do not race with each other, so each counts as a read."""
        self.load(addresses, operands[0].itemsize, active)
        return self._threads.shared.update(self._threads.block, addresses, function, operands, active)


def vector(operand: Registers) -> list[str]:
    return operand if isinstance(operand, list) else [operand]
