"""A launch: the registers that a kernel starts with, and the order in which its waves run."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from scaledmm.simulator.amd import code_objects, counters
from scaledmm.simulator.amd.assembly import TTMP
from scaledmm.simulator.amd.code_objects import Kernel
from scaledmm.simulator.amd.rules import execute
from scaledmm.simulator.amd.transfers import SCRATCH_DESCRIPTOR, AddressSpace
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import Array, KernelFaultError, Memory, Shape, batches

LDS_BYTES = {"gfx950": 160 << 10}  # for one workgroup, where it is not 64 KiB
_CODE, _ARGUMENTS, _PACKET = 1 << 44, 2 << 44, 3 << 44  # addresses that no allocation has
_COMPATIBILITY_PROLOGUE = 256  # bytes that load the arguments where the hardware does not preload them
_IEEE_FLOATS = 0xF0  # round to nearest, and keep subnormals


def launch(
    image: bytes, name: str, grid: Shape, block: Shape, dynamic_lds_bytes: int, values: list[int], memory: Memory
) -> None:
    """Runs the kernel `name` of a code object. `values` has an integer for each argument, and `grid` counts groups."""
    kernel = code_objects.load(image).kernels[name]
    lds_bytes = kernel.descriptor.lds_bytes + dynamic_lds_bytes
    _check(kernel, block, lds_bytes)
    arguments = _arguments(kernel, grid, block, values)
    packet = struct.pack("<4x3H2x3I40x", *block, *(groups * size for groups, size in zip(grid, block, strict=True)))
    constants = {_CODE: kernel.code.segments, _ARGUMENTS: arguments, _PACKET: np.frombuffer(bytearray(packet), "u1")}
    space = AddressSpace(memory, [Memory(data, base=base, name="constant memory") for base, data in constants.items()])
    waves_per_group = math.ceil(math.prod(block) / kernel.metadata[".wavefront_size"])
    for groups in batches(grid, max(math.prod(block), 64), lds_bytes):
        waves = Waves(kernel, len(groups), waves_per_group, lds_bytes, space)
        _start(waves, kernel, arguments, np.unravel_index(groups[waves.group], grid, order="F"), block)
        with np.errstate(all="ignore"):
            _run(waves, kernel)


def _check(kernel: Kernel, block: Shape, lds_bytes: int) -> None:
    metadata, name = kernel.metadata, kernel.metadata[".name"]
    required = metadata.get(".reqd_workgroup_size", list(block))
    if list(block) != required or math.prod(block) > metadata[".max_flat_workgroup_size"]:
        raise KernelFaultError(f"{name} was not compiled for workgroups of {block}")
    if lds_bytes > LDS_BYTES.get(kernel.code.arch, 64 << 10):
        raise KernelFaultError(f"{name} needs {lds_bytes} bytes of LDS, which {kernel.code.arch} does not have")
    if kernel.descriptor.resources_1 >> 12 & 0xFF != _IEEE_FLOATS:
        raise KernelFaultError(f"{name} asks for a floating-point mode that is not modelled")


def _arguments(kernel: Kernel, grid: Shape, block: Shape, values: list[int]) -> Array:
    hidden = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)}
    hidden |= {f"hidden_group_size_{axis}": size for axis, size in zip("xyz", block, strict=True)}
    explicit = [argument for argument in kernel.arguments if not argument[".value_kind"].startswith("hidden")]
    if len(explicit) != len(values):
        raise KernelFaultError(f"{kernel.metadata['.name']} takes {len(explicit)} arguments, not {len(values)}")
    # The compiler widens a load up to the next 64 bytes.
    segment, values = bytearray(kernel.metadata[".kernarg_segment_size"] // 64 * 64 + 64), iter(values)
    for argument in kernel.arguments:
        value = next(values) if argument in explicit else hidden.get(argument[".value_kind"], 0)
        offset, size = argument[".offset"], argument[".size"]
        segment[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
    return np.frombuffer(segment, np.uint8)


def _start(waves: Waves, kernel: Kernel, arguments: Array, group_ids: Sequence[Array], block: Shape) -> None:
    """As "Initial Kernel Execution State" in LLVM's guide lays down."""
    descriptor, threads = kernel.descriptor, math.prod(block)
    unused, packet, pointer = (0, 0), (0, _PACKET >> 32), (0, _ARGUMENTS >> 32)
    offered = SCRATCH_DESCRIPTOR, packet, unused, pointer, unused, unused, (descriptor.scratch_bytes,)
    user: list[Any] = [word for bit, words in enumerate(offered) if descriptor.properties >> bit & 1 for word in words]
    user += list(arguments.view(np.uint32)[: descriptor.preloaded_words])
    system: list[Any] = [ids for axis, ids in enumerate(group_ids) if descriptor.resources_2 >> 7 + axis & 1]
    system += [0] * (descriptor.resources_2 & 1)  # the wave's offset in scratch memory
    registers = dict(enumerate(user))
    wave_in_group = waves.wave % math.ceil(threads / waves.width)
    if waves.arch.startswith("gfx12"):
        x, y, z = group_ids
        registers |= {TTMP + 7: y | z << 16, TTMP + 8: wave_in_group << 25, TTMP + 9: x}
    else:
        registers |= dict(enumerate(system, descriptor.resources_2 >> 1 & 31))
    for number, value in registers.items():
        waves.scalars[number] = value

    thread = wave_in_group * waves.width + waves.lane
    x, y, z = np.unravel_index(thread % threads, block, order="F")
    waves.vectors[0] = (x | y << 10 | z << 20).astype(np.uint32)
    exists = np.packbits(thread < threads, axis=1, bitorder="little")
    waves.write(waves.exec_register, exists.view(f"u{waves.width // 8}"))
    waves.jump(_CODE + descriptor.entry + _COMPATIBILITY_PROLOGUE * bool(descriptor.preloaded_words))


def _run(waves: Waves, kernel: Kernel) -> None:
    while not waves.ended.all():
        if (waves.waiting | waves.ended).all():
            _pass_barrier(waves, kernel)
        address, meeting = choose(waves, ~(waves.waiting | waves.ended))
        waves.must_schedule = False
        while not waves.must_schedule:
            instruction = waves.order.instruction = kernel.code.instruction_at(address - _CODE)
            address = waves.next_address = address + 4 * len(instruction.words)
            try:
                if waves.in_flight:
                    counters.check_registers(waves, instruction)
                execute(waves, instruction)
                counters.count(waves, instruction)
            except KernelFaultError as fault:
                raise type(fault)(f"{kernel.metadata['.name']}, at `{instruction}`: {fault}") from None
            if address >= meeting and not waves.must_schedule:
                waves.jump(address)


def choose(waves: Waves, ready: Array) -> tuple[int, int]:
    """The waves that are furthest behind run first, so that waves which a branch has parted meet again.

    Returns their address, and that of the next waves.
    """
    address = int(waves.pc[ready].min())
    waves.run_only(ready & (waves.pc == address))
    return address, int(waves.pc[ready & ~waves.running].min(initial=2**62))


def _pass_barrier(waves: Waves, kernel: Kernel) -> None:
    """Waves that have ended are not waited for."""
    waves.barrier.open((~waves.ended).reshape(waves.order.blocks, -1).sum(1))
    leaving = waves.barrier.leave(waves.waiting[:, 0])
    if not leaving.any():
        raise KernelFaultError(f"{kernel.metadata['.name']} hangs: nothing completes the wait at a barrier")
    waves.waiting &= ~leaving[:, None]
