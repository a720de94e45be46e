"""The counters of a wave's memory operations in flight, and the instructions that wait for them.

"Data Dependency Resolution" in AMD's ISA guides; LLVM's SIInsertWaitcnts.cpp for what each generation counts.
"""

import functools
import re

from scaledmm.simulator.amd.assembly import ACCUMULATORS, Instruction, Operand
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.races.order import Queue

LDS = Queue("a wait for LDS (lgkmcnt or dscnt)", in_order=True)
LOADS = Queue("a wait for loads (vmcnt or loadcnt)")
_SCALAR_LOADS = Queue("a wait for scalar loads (lgkmcnt or kmcnt)")  # these return in any order

_COUNTERS = {"vm": [LOADS], "load": [LOADS], "lgkm": [LDS, _SCALAR_LOADS], "ds": [LDS], "km": [_SCALAR_LOADS]}
_COUNTERS |= {name: [] for name in ("exp", "vs", "store", "sample", "bvh")}  # these guard no register, and no LDS
_NAMES = {"s": [f"s{n}" for n in range(128)], "v": [f"{file}{n}" for file in "va" for n in range(ACCUMULATORS)]}
_VECTOR_MEMORY = r"(?:global|buffer|flat|scratch)_"
_NO_REGISTERS = re.compile(r"s_(?:wait|delay_alu|sendmsg|barrier|endpgm|nop|clause|branch)|v_nop|\w+_(?:inv|wb)")


def check_registers(waves: Waves, instruction: Instruction) -> None:
    """Before it runs. A load may follow one of its own queue into a register, since they return in order."""
    queue, results, operands = _facts(instruction, waves.rdna)
    for register in filter(waves.in_flight.__contains__, operands):
        waves.in_flight.check(register, waves.running[:, 0], True)
    for register in filter(waves.in_flight.__contains__, results):
        waves.in_flight.check(register, waves.running[:, 0], True, None if queue is _SCALAR_LOADS else queue)


def count(waves: Waves, instruction: Instruction) -> None:
    """After it has run."""
    queue, results, _ = _facts(instruction, waves.rdna)
    if queue:
        waves.in_flight.claim(results, queue, waves.running[:, 0])
        waves.order.commit(queue, waves.running[:, 0])


@functools.lru_cache(1 << 16)
def _facts(instruction: Instruction, rdna: bool) -> tuple[Queue | None, list[str], list[str]]:
    """The queue that it joins, the registers that it writes when it completes, and its other registers."""
    name = instruction.name
    if name == "v_dual":
        return None, [], [register for half in instruction.halves for register in _facts(half, rdna)[2]]
    if _NO_REGISTERS.match(name):
        return None, [], []
    operands, queue, returns = instruction.operands, None, False
    if name.startswith("ds_"):
        queue, returns = LDS, "store" not in name
    elif name.startswith("s_load"):
        queue, returns = _SCALAR_LOADS, True
    elif re.match(_VECTOR_MEMORY, name):
        loads = "_load" in name or ("_atomic" in name and len(operands) == 4)
        queue = LOADS if loads or not rdna else None  # CDNA counts stores with loads
        returns = loads and not re.search(r"[_ ]lds\b|_lds_", instruction.text)
    return queue, _names(operands[:returns]), _names(operands[returns:])


def _names(operands: list[Operand]) -> list[str]:
    return [name for each in operands if each.file for name in _NAMES[each.file][each.first : each.first + each.count]]


@rule(r"s_waitcnt")
def wait_for_counters(waves: Waves, instruction: Instruction) -> None:
    for name, left in re.findall(r"(\w+)cnt\((\d+)\)", instruction.text):
        _wait(waves, name, int(left))


@rule(r"s_wait(?:cnt)?_([a-z]+)cnt(_dscnt)?")
def wait_for_a_counter(waves: Waves, instruction: Instruction, name: str, and_lds: str | None) -> None:
    left = int(instruction.text.split()[-1], 0)
    _wait(waves, name, left >> 8 if and_lds else left)
    if and_lds:
        _wait(waves, "ds", left & 0xFF)


def _wait(waves: Waves, name: str, left: int) -> None:
    if name not in _COUNTERS:
        raise KernelFaultError(f"the counter {name}cnt is unknown")
    for queue in _COUNTERS[name]:
        if queue is not _SCALAR_LOADS or not left:
            waves.order.wait(queue, waves.running[:, 0], left)
