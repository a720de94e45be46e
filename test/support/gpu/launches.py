"""Records each launch with the memory that it starts from, so that it can run again with no driver and no compile."""

import itertools
from dataclasses import dataclass

import numpy as np
from support.gpu import simulation

from scaledmm.simulator import amd, ptx
from scaledmm.simulator.amd import code_objects
from scaledmm.simulator.memory import Memory

_BASE, _GAP, _PAGE = 1 << 37, 256, 4096
_ELF = b"\x7fELF"


@dataclass(frozen=True)
class Launch:
    image: bytes
    name: str
    grid: tuple
    block: tuple
    shared_bytes: int
    values: list
    data: np.ndarray
    live: np.ndarray

    @property
    def is_ptx(self):
        return not self.image.startswith(_ELF)

    def run(self):
        """The memory that it leaves."""
        memory, vendor = Memory(self.data.copy(), self.live, _BASE), ptx if self.is_ptx else amd
        vendor.launch(self.image, self.name, self.grid, self.block, self.shared_bytes, self.values, memory)
        return memory.data


class Recorder(simulation.Machine):
    def __init__(self, *gpus):
        super().__init__(*gpus)
        self.launches = []

    def launch(self, image, name, grid, block, shared_bytes, values, memory):
        if image.startswith(_ELF):  # an integer comes in eight bytes, which could pass for a pointer
            arguments = code_objects.load(image).kernels[name].arguments
            values = [value % 256 ** argument[".size"] for value, argument in zip(values, arguments, strict=False)]
        self.launches.append(Launch(image, name, grid, block, shared_bytes, *_packed(values, memory)))
        return super().launch(image, name, grid, block, shared_bytes, values, memory)


def record(folder, calls, gpu):
    """As `simulation.run`. Returns the results of each call, and the launches."""
    machine = Recorder(gpu)
    return simulation.call(machine, folder, calls), machine.launches


def _packed(values, memory):
    """Copies the allocations that `values` point into side by side, and moves the pointers with them."""
    pointers = {value for value in values if 0 <= value - memory.base < len(memory.data)}
    pointers = {value for value in pointers if memory.live[value - memory.base]}
    extents = {value: _extent(memory.live, value - memory.base) for value in pointers}
    spans = sorted(set(extents.values()))
    ends = [*itertools.accumulate((((end - start) // _GAP + 2) * _GAP for start, end in spans), initial=_GAP)]
    data, live, moved = *np.zeros((2, ends[-1]), np.uint8), {}
    for at, (start, end) in zip(ends, spans, strict=False):
        data[at : at + end - start], live[at : at + end - start] = memory.data[start:end], 1
        moved[start, end] = _BASE + at - memory.base - start
    return [value + moved[extents[value]] if value in pointers else value for value in values], data, live


def _extent(live, offset):
    """Of the allocation that holds this byte. A gap lies on either side."""
    return offset + 1 - _run_length(live[offset::-1]), offset + _run_length(live[offset:])


def _run_length(live):
    """A page at a time, because the whole arena is far larger than the host's memory."""
    start = next(at for at in range(0, len(live), _PAGE) if not live[at : at + _PAGE].all())
    return start + int(live[start : start + _PAGE].argmin())
