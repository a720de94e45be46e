"""Compiling for one instruction set of the tuned CPU kernels, on this host."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest

import scaledmm
from scaledmm.kernels.cpu import isa
from scaledmm.targets import cpu

ISAS = {row.name: row for row in isa.ISAS}


def instruction_set(name):
    """A row by name; `NAME emulated` is its logic in plain vector operations. Skips what the host cannot run."""
    row, host = ISAS[name.removesuffix(" emulated")], isa.best_for(cpu.find("cpu"))
    if name.endswith(" emulated"):
        return replace(row, native=False, control=host.control)
    if not cpu.host_features().issuperset(row.needs.split()):
        pytest.skip(f"this CPU lacks some of: {row.needs}")
    return row


@contextlib.contextmanager
def forced(name):
    """Gives the least target that has this instruction set, so that no other instruction slips in, or else a twin."""
    row = instruction_set(name)
    runnable = (target for target in cpu.TARGETS.values() if target.features <= cpu.host_features())
    target = next((target.name for target in runnable if isa.best_for(target) == row), "cpu")
    with contextlib.nullcontext() if row.native else mock.patch.object(isa, "best_for", lambda target: row):
        yield target


def compile_for(name, program):
    with forced(name) as target:
        model = scaledmm.compile(program, target=target, threads=1)
    assert all(kernel.split()[0] == name.split()[0] for kernel in kernels_of(model)), kernels_of(model)
    return model


def kernels_of(model):
    return [call["kernel"] for call in model._executable.folder.manifest.calls]
