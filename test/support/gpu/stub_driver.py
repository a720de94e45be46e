"""The child process of `simulation.run`: calls a compiled model through IREE's CUDA driver, on the stub.

python -m support.gpu.stub_driver LIBRARY CAPABILITY SHARED_BYTES MODEL SCRATCH
"""

import ctypes
import math
import os
import pickle
import signal
import socket
import sys
from pathlib import Path

import numpy as np
from support.gpu import ptx_machine

import scaledmm

_SECONDS = 400


def _size(library, name):
    return ctypes.c_size_t.in_dll(library, name).value


def call_model(library, folder, scratch):
    results, error = [], None
    try:
        model = scaledmm.load(folder)
        results = [model(*arguments) for arguments in pickle.loads((scratch / "calls").read_bytes())]
    except scaledmm.Error as raised:
        error = raised
    (scratch / "results").write_bytes(pickle.dumps((results, error, _size(library, "stub_largest"))))


def serve_launches(library, connection):
    """Runs each launch that the stub reports, until the model's process ends."""
    size, arena, live = (_size(library, name) for name in ("stub_size", "stub_arena", "stub_live"))
    data, live = (np.frombuffer((ctypes.c_char * size).from_address(at), np.uint8) for at in (arena, live))
    memory = ptx_machine.Memory(data, live, arena)
    for line in connection.makefile():
        name, *numbers = line.split()
        address, *numbers = map(int, numbers)
        ptx, grid, block = ctypes.string_at(address).decode(), tuple(numbers[:3]), tuple(numbers[3:6])
        _launch(ptx, name, grid, block, numbers[6], numbers[7:], memory)
        connection.send(b".")


def _launch(ptx, name, grid, block, shared_bytes, values, memory):
    entry = ptx_machine.parse(ptx, name)
    assert math.prod(block) == entry.max_threads, f"{name}: a block of {block} for {entry.max_threads} threads"
    if ptx.startswith("// {"):
        from support.gpu import triton_launches

        triton_launches.run(ptx, grid, values, memory)
    else:
        arguments = dict(zip(entry.parameters, values, strict=True))
        ptx_machine.Machine(entry, grid, block, shared_bytes, arguments, memory).run()


def main(path, capability, shared_bytes, folder, scratch):
    library, (ours, theirs) = ctypes.CDLL(path), socket.socketpair()
    settings = {"stub_capability": capability, "stub_shared_limit": shared_bytes, "stub_socket": theirs.fileno()}
    for name, value in settings.items():
        ctypes.c_int.in_dll(library, name).value = int(value)
    child = os.fork()
    signal.alarm(_SECONDS)
    if not child:
        ours.close()
        call_model(library, folder, Path(scratch))
        return 0
    theirs.close()
    try:
        serve_launches(library, ours)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
