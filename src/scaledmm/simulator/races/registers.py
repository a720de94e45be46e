"""The registers that asynchronous operations have yet to write, or to read."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from scaledmm.simulator.memory import Array
from scaledmm.simulator.races.order import Order, Queue


@dataclass(eq=False)
class _Claim:
    queue: Queue
    time: int
    warps: Array | None  # those that have not been seen to wait for it
    writes: bool


class RegistersInFlight(dict[Hashable, list[_Claim]]):
    """A claim is dropped when its register is next touched, so a wait costs nothing here."""

    def __init__(self, order: Order) -> None:
        self._order = order

    def claim(self, registers: Iterable[Hashable], queue: Queue, warps: Array, writes: bool = True) -> None:
        claim = _Claim(queue, self._order.tick(), warps, writes)
        for register in registers:
            older = self.get(register, ())
            self[register] = [claim, *(other for other in older if not _covers(claim, other))]

    def check(self, register: Hashable, warps: Array, writes: bool, queue: Queue | None = None) -> None:
        """An operation of the claim's own `queue` may follow it."""
        if claim := self.pending(register, warps, writes, queue):
            raise self._order.race(f"the register {register}", claim.time, claim.queue.wait)

    def pending(self, register: Hashable, warps: Array, writes: bool, queue: Queue | None = None) -> _Claim | None:
        claims = self.get(register, [])
        for claim in claims:
            if claim.warps is None or claim.queue is queue or not (writes or claim.writes):
                continue
            index = self._order.index(claim.queue)
            left = claim.warps & (self._order.done[:, index] < claim.time)
            claim.warps = left if left.any() else None
            if claim.warps is not None and (left & warps).any():
                return claim
        if all(claim.warps is None for claim in claims):
            self.pop(register, None)
        return None


def _covers(new: _Claim, old: _Claim) -> bool:
    """Whether waiting for `new` completes `old` too."""
    if old.warps is None:
        return True
    same_kind = old.queue is new.queue and old.writes <= new.writes
    return same_kind and (old.warps is new.warps or not (old.warps > new.warps).any())
