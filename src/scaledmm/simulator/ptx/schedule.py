"""Control flow. Threads that branch apart run in turn, and meet again where they must execute together.

Threads that an instruction holds back, at a barrier for one, try it again once no others can run.
"""

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.ptx import rules
from scaledmm.simulator.ptx.source import Statement
from scaledmm.simulator.ptx.threads import Threads

_MOST_STEPS = 20_000_000
_BRANCHES, _TABLE_BRANCHES, _ENDS = ("bra", "bra.uni"), ("brx.idx", "brx.idx.uni"), ("ret", "exit")


class Schedule:
    def __init__(self, threads: Threads) -> None:
        self.threads, self.kernel = threads, threads.kernel
        self.rules = [rules.find(statement.opcode) for statement in self.kernel.statements]
        self.ready: dict[int, Array] = {0: threads.active}  # the threads that are at each statement
        self.held: dict[int, Array] = {}

    def run(self) -> None:
        moved = False
        for _ in range(_MOST_STEPS):
            if not self.ready:
                if not self.held:
                    return
                if not moved:
                    places = " and ".join(f"`{self.kernel.statements[at]}`" for at in sorted(self.held))
                    raise KernelFaultError(f"{self.kernel.name} hangs: nothing completes the wait at {places}")
                self.ready, self.held, moved = self.held, {}, False
            position, here = self.take()
            statement = self.threads.order.instruction = self.kernel.statements[position]
            try:
                moved |= self._step(statement, position, here)
            except KernelFaultError as fault:
                raise type(fault)(f"{self.kernel.name}, at `{statement}`: {fault}") from None
        raise KernelFaultError(f"{self.kernel.name} does not end")

    def take(self) -> tuple[int, Array]:
        """The statement to run next, and its threads."""
        if len(self.ready) == 1:
            return self.ready.popitem()
        position = min(self.ready, key=lambda at: (self.rules[at].priority, at))
        return position, self.ready.pop(position)

    def _step(self, statement: Statement, position: int, here: Array) -> bool:
        """Returns whether any thread has got past it."""
        threads, rule = self.threads, self.rules[position]
        active = here & threads.read(statement.guard, "pred") if statement.guard else here
        if statement.opcode in (*_BRANCHES, *_TABLE_BRANCHES, *_ENDS):
            self._branch(statement, active)
            _send(self.ready, position + 1, here & ~active)
            return True
        held = None
        if rule.together > rules.THREAD and (self.ready or self.held):
            held = self._incomplete(active, min(rule.together, threads.block_size)) & here
            active = active & ~held
        if count := np.count_nonzero(active):
            threads.begin(active, count == threads.count, rule.queue)
            if (waiting := rule.execute(threads, *statement.operands)) is not None:
                held = waiting if held is None else held | waiting
        if held is not None and held.any():
            _send(self.held, position, held)
            return _send(self.ready, position + 1, here & ~held)
        self.ready[position + 1] = self.ready[position + 1] | here if position + 1 in self.ready else here
        return True

    def _branch(self, statement: Statement, active: Array) -> None:
        if statement.opcode in _ENDS:
            self.threads.ended |= active
        elif statement.opcode in _BRANCHES:
            _send(self.ready, self.kernel.labels[statement.operands[0]], active)
        else:
            index, labels = self.threads.read(statement.operands[0], "u32"), self.kernel.tables[statement.operands[1]]
            if (index[active] >= len(labels)).any():
                raise KernelFaultError("the index is past the end of the table")
            for each, label in enumerate(labels):
                _send(self.ready, self.kernel.labels[label], active & (index == each))

    def _incomplete(self, active: Array, size: int) -> Array:
        """The groups of which some threads are elsewhere. Threads that have ended are not waited for."""
        elsewhere = np.logical_or.reduce([*self.ready.values(), *self.held.values()])
        group = self.threads.group(size)
        return np.isin(group, np.intersect1d(group[active], group[elsewhere]))


def _send(places: dict[int, Array], position: int, chosen: Array) -> bool:
    if not chosen.any():
        return False
    places[position] = places[position] | chosen if position in places else chosen
    return True


@rules.rule("trap")
def _trap(threads: Threads) -> None:
    raise KernelFaultError("the kernel traps")
