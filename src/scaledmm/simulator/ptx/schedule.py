"""Control flow. Threads that branch apart run in turn, and meet again where they must execute together."""

import numpy as np

from scaledmm.simulator.memory import KernelFaultError
from scaledmm.simulator.ptx import rules

_MOST_STEPS = 20_000_000
_BRANCHES, _ENDS = ("bra", "bra.uni"), ("ret", "exit")


def run(kernel, threads):
    table = [rules.find(statement.opcode) for statement in kernel.statements]
    waiting = {0: threads.active}  # the threads that are at each statement
    with np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            if not waiting:
                return
            position = min(waiting, key=lambda at: (table[at].together, at))
            statement, here = kernel.statements[position], waiting.pop(position)
            try:
                _step(threads, statement, table[position], position, here, waiting)
            except KernelFaultError as fault:
                raise KernelFaultError(f"{kernel.name}, at {statement}: {fault}") from None
    raise KernelFaultError(f"{kernel.name} does not end")


def _step(threads, statement, rule, position, here, waiting):
    active = here & threads.read(statement.guard, "pred") if statement.guard else here
    if statement.opcode in _BRANCHES or statement.opcode in _ENDS:
        if statement.opcode in _BRANCHES:
            _send(waiting, threads.kernel.labels[statement.operands[0]], active)
        _send(waiting, position + 1, here & ~active)
        return
    if count := np.count_nonzero(active):
        threads.active, threads.all_active = active, count == threads.count
        if rule.together > rules.THREAD and waiting:
            _check_together(active, waiting.values(), min(rule.together, threads.block_size))
        rule.execute(threads, *statement.operands)
    waiting[position + 1] = waiting[position + 1] | here if position + 1 in waiting else here


def _send(waiting, position, chosen):
    if chosen.any():
        waiting[position] = waiting.get(position, False) | chosen


def _check_together(active, elsewhere, size):
    """Threads that have ended are not waited for."""
    present = active.reshape(-1, size).any(1)
    if any((present & others.reshape(-1, size).any(1)).any() for others in elsewhere):
        raise KernelFaultError(f"only some of a group of {size} threads reach it")


@rules.rule("trap")
def _trap(threads):
    raise KernelFaultError("the kernel traps")
