"""TMA: descriptors that a kernel makes, and the copies of a tensor's boxes into shared memory ("Tensors", tiled mode).

The limits on a descriptor are those that the CUDA Driver API gives for `cuTensorMapEncodeTiled`.
"""

import math

import numpy as np

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.ptx import mbarriers
from scaledmm.simulator.ptx.rules import SHARED, WARP, one_of, rule
from scaledmm.simulator.ptx.source import Address, Box
from scaledmm.simulator.ptx.threads import Threads

_SIZE, _CHUNK = 128, 16  # bytes of a descriptor, and of what a swizzle keeps together
# The real layout is opaque, so this one is the interpreter's own. Axis 0 is the innermost, and has no stride.
_FIELDS = [("global_address", "u8", 1), ("global_stride", "u8", 4)]
_FIELDS += [(name, "u4", 5) for name in ("global_dim", "box_dim", "element_stride")]
_FIELDS += [(name, "u4", 1) for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")]
_DESCRIPTOR = np.dtype([(name, type, (count,)) for name, type, count in _FIELDS])
_PLACES = dict(_DESCRIPTOR.fields or {})
# By the values in the table "Tensormap new_val validity".
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 9: 8, 10: 2}
_SWIZZLE_BYTES = {0: _CHUNK, 1: 32, 2: 64, 3: 128}


class _Acquired(dict[tuple[int, int], bytes]):
    """The descriptors that each block's TMA has been shown, by block and address."""

    def __init__(self, threads: Threads) -> None:
        pass


def _first_lanes(threads: Threads) -> Array:
    return threads.active & (threads.lane == 0)


@rule(rf"tensormap\.replace\.tile\.{one_of('field', _PLACES)}\.{SHARED}\.b1024\.(?P<type>b32|b64)")
def _replace(threads: Threads, address: Address, *operands: str, field: str, type: str) -> None:
    *axis, value = operands
    (values, offset), start = _PLACES[field][:2], threads.address(address, "shared")
    if (start[threads.active] % _SIZE).any():
        raise KernelFaultError(f"a descriptor is not aligned to {_SIZE} bytes")
    at = start + offset + (int(axis[0], 0) if axis else 0) * values.base.itemsize
    threads.store("shared", at, threads.words(value, type).view("u1"), threads.active)


@rule(rf"tensormap\.cp_fenceproxy\.global\.{SHARED}\.tensormap::generic\.release\.(?:cta|gpu|sys)\.sync\.aligned", WARP)
def _publish(threads: Threads, target: Address, source: Address, size: str) -> None:
    descriptors = threads.load("shared", threads.address(source, "shared"), _SIZE, _first_lanes(threads))
    threads.store("global", threads.address(target, "global"), descriptors, _first_lanes(threads))


@rule(r"fence\.proxy\.tensormap::generic\.acquire\.(?:cta|gpu|sys)")
def _acquire(threads: Threads, address: Address, size: str) -> None:
    addresses = threads.address(address, "global")
    descriptors = threads.load("global", addresses, _SIZE, threads.active)
    for thread in np.flatnonzero(threads.active):
        threads.state(_Acquired)[threads.block[thread], addresses[thread]] = descriptors[thread].tobytes()


@rule(r"cp\.async\.bulk\.tensor\.(?P<rank>[1-5])d\.shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes")
def _load_box(threads: Threads, target: Address, box: Box, mbarrier: Address, *, rank: str) -> None:
    targets, addresses = threads.address(target, "shared"), threads.address(Address(box.descriptor, 0), "global")
    descriptors, corners = threads.load("global", addresses, _SIZE, threads.active), threads.words(box.corner, "s32")
    for thread in np.flatnonzero(threads.active):
        stored = descriptors[thread].tobytes()
        if threads.state(_Acquired).get((threads.block[thread], addresses[thread])) != stored:
            raise KernelFaultError("a race on the descriptor, for want of fence.proxy.tensormap")
        chunks, width = _box(threads, np.frombuffer(stored, _DESCRIPTOR, 1)[0], corners[thread], int(rank))
        if targets[thread] % _SIZE:
            raise KernelFaultError(f"a box in shared memory is not aligned to {_SIZE} bytes")
        # "Swizzling Modes": within each row of 128 bytes, a chunk's number is XORed with the row's.
        at = targets[thread] + _CHUNK * np.arange(len(chunks))
        at ^= (at >> 7 & width // _CHUNK - 1) << 4
        threads.begin(threads.index == thread, False, threads.queue)
        threads.queue = mbarriers.queue_of(threads, mbarrier)
        threads.write_shared(np.full(len(at), thread), at, chunks)
        mbarriers.complete_bytes(threads, mbarrier, chunks.size)


def _box(threads: Threads, descriptor: np.void, corner: Array, rank: int) -> tuple[Array, int]:
    """Its chunks in order, with zeros for what lies outside the tensor, and the width of its swizzle."""
    size, width = _ELEMENT_BYTES.get(descriptor["elemtype"][0]), _SWIZZLE_BYTES.get(descriptor["swizzle_mode"][0])
    is_plain = (descriptor["element_stride"][:rank] == 1).all() and not descriptor["interleave_layout"][0]
    if not (size and width and is_plain) or descriptor["fill_mode"][0]:
        raise KernelFaultError("the interpreter does not know this kind of descriptor")
    start, strides = int(descriptor["global_address"][0]), descriptor["global_stride"][: rank - 1].astype(np.int64)
    # From here on, axis 0 counts bytes.
    ends, sides, corner = (
        np.array([size, *[1] * (rank - 1)]) * x[:rank]
        for x in (descriptor["global_dim"], descriptor["box_dim"], corner)
    )
    rules = {
        "the descriptor has another rank": descriptor["rank"][0] + 1 == rank,
        "the tensor or the box is not aligned to 16 bytes": not (np.r_[start, strides, sides[0], corner[0]] % 16).any(),
        "a size is 0, or a stride is too long": ends.all() and sides.all() and (strides < 2**40).all(),
        "a side of the box is longer than 256": (descriptor["box_dim"] <= 256).all(),
        "a row of the box is not as wide as its swizzle": width in (_CHUNK, sides[0]),
    }
    if broken := [text for text, holds in rules.items() if not holds]:
        raise KernelFaultError(broken[0])
    step, addresses, inside = math.gcd(_CHUNK, ends[0]), np.array(start), np.array(True)
    for axis in reversed(range(rank)):
        index = corner[axis] + np.arange(0, sides[axis], 1 if axis else step)
        addresses = addresses[..., None] + index * (strides[axis - 1] if axis else 1)
        inside = inside[..., None] & (index >= 0) & (index < ends[axis])
    found = np.zeros((*inside.shape, step), np.uint8)
    if inside.any():
        found[inside] = threads.load("global", addresses[inside], step, inside[inside])
    return found.reshape(-1, _CHUNK), width
