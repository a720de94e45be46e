"""Loads, stores, atomics and asynchronous copies."""

from typing import Any

import numpy as np

from scaledmm.simulator.memory import Functions, KernelFaultError
from scaledmm.simulator.ptx.integers import LOGIC
from scaledmm.simulator.ptx.rules import SHARED, flag, one_of, rule
from scaledmm.simulator.ptx.source import Address, Registers
from scaledmm.simulator.ptx.threads import WINDOWS, Threads, dtype_of, vector
from scaledmm.simulator.races.order import Queue

COPIES = Queue("cp.async.wait_group")
BULK_STORES = Queue("cp.async.bulk.wait_group", async_proxy=True)  # from shared memory to global
_TYPE = r"(?P<type>[bus](?:8|16|32|64)|f32|f64)"
_SPACE = r"(?:\.(?P<space>global|shared|local|const)(?:::cta)?)?"
# One thread runs at a time and nothing is cached, so orderings and hints change nothing.
_ORDER = r"(?:\.(?:volatile|weak|relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|cv|wb|wt|L1::\w+|L2::\d+B))*"


@rule(rf"ld\.param(?:::entry)?\.{_TYPE}")
def _load_parameter(threads: Threads, result: str, address: Address, *, type: str) -> None:
    value = threads.arguments[address.base] >> 8 * address.offset
    threads.write(result, np.full(threads.count, value, np.uint64).astype(dtype_of(type)))


@rule(rf"ld{_ORDER}{_SPACE}{_HINTS}(?:\.v[248])?\.{_TYPE}")
def _load(threads: Threads, results: Registers, address: Address, *, space: str | None, type: str) -> None:
    dtype = dtype_of(type)
    data = threads.load(space, threads.address(address, space), dtype.itemsize * len(vector(results)), threads.active)
    threads.write_words(results, data.view(dtype))


@rule(rf"st{_ORDER}{_SPACE}{_HINTS}(?:\.v[248])?\.{_TYPE}")
def _store(threads: Threads, address: Address, sources: Registers, *, space: str | None, type: str) -> None:
    threads.store(space, threads.address(address, space), threads.words(sources, type).view("u1"), threads.active)


@rule(rf"cvta(?P<back>\.to)?\.{one_of('space', WINDOWS)}\.u64")
def _convert_address(threads: Threads, result: str, source: str, *, back: str | None, space: str) -> None:
    start = 0 if space == "const" else WINDOWS[space]  # constants have their generic addresses already
    threads.write(result, threads.read(source, "s64") + (-start if back else start))


_ATOMICS: Functions = {
    **{name: LOGIC[name] for name in ("and", "or", "xor")},
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


@rule(rf"(?:atom|red){_ORDER}{_SPACE}{_ORDER}\.{one_of('name', _ATOMICS)}\.{_TYPE}")
def _atomic(threads: Threads, *operands: Any, space: str | None, name: str, type: str) -> None:
    operands = operands if isinstance(operands[0], str) else ("_", *operands)
    result, address, *sources = list[Any](operands)
    values = [threads.read(source, type) for source in sources]
    values = [value.view(f"f{value.itemsize}") for value in values] if type.startswith("f") else values
    old = threads.update(space, threads.address(address, space), _ATOMICS[name], values)
    threads.write(result, old.view(dtype_of(type)))


@rule(rf"cp\.async\.c[ag]\.{SHARED}\.global(?:\.L2::\d+B)?", queue=COPIES)
def _copy(threads: Threads, target: Address, source: Address, size: str, present: str | None = None) -> None:
    present, size = threads.read(present or size, "u32"), int(size, 0)
    if not np.isin(present[threads.active], (0, size)).all():
        raise KernelFaultError("the interpreter does not know copies that are filled in part")
    data = threads.load("global", threads.address(source, "global"), size, threads.active & (present > 0))
    threads.store("shared", threads.address(target, "shared"), data, threads.active)


@rule(rf"cp\.async{flag('bulk')}\.commit_group")
def _commit_copies(threads: Threads, *, bulk: str | None) -> None:
    threads.order.commit(BULK_STORES if bulk else COPIES, threads.active_warps)


@rule(rf"cp\.async{flag('bulk')}\.wait_group(?:\.read)?")
def _wait_for_copies(threads: Threads, left: str, *, bulk: str | None) -> None:
    threads.order.wait(BULK_STORES if bulk else COPIES, threads.active_warps, int(left, 0))


@rule(r"cp\.async\.wait_all")
def _wait_for_all_copies(threads: Threads) -> None:
    threads.order.commit(COPIES, threads.active_warps)
    threads.order.wait(COPIES, threads.active_warps)


@rule(rf"fence\.proxy\.async(?:\.{SHARED})?")
def _proxy_fence(threads: Threads) -> None:
    threads.order.fence_proxy(threads.active_warps)


@rule(r"fence\.(?:sc|acq_rel)\.(?:cta|gpu|sys)|membar\.(?:cta|gl|sys)")
def _fence(threads: Threads) -> None:
    """Races on global memory are not checked."""
