"""No kernel reads or writes outside its buffers. A fault ends a forked child, not the tests."""

import ctypes
import mmap
import signal

import pytest
import torch
from support.calls import Matmuls, draw
from support.cpu_kernels import compile_for
from support.memory import exit_status, sanitised

import scaledmm
from scaledmm.kernels.cpu.matmul import reading


@pytest.fixture
def sanitiser():
    with sanitised():
        yield


def before_a_guard_page(tensor):
    """A copy that ends where an unreadable page begins. Its size must keep it aligned, or the call would copy it."""
    assert tensor.nbytes % 64 == 0
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return (
        memory[size - tensor.nbytes : size]
        .copy_(tensor.flatten().view(torch.uint8))
        .view(tensor.dtype)
        .view(tensor.shape)
    )


@pytest.mark.parametrize(
    ("name", "recipe"), [("avx512-bf16", "nvfp4_two_level"), ("avx2", "1x128_128x128"), ("avx2", "rowwise")]
)
def test_every_access_is_in_bounds(sanitiser, name, recipe):
    module = Matmuls([draw(recipe, 5, 37, 294, swizzle=0, bias=torch.bfloat16)], constant="")
    model = compile_for(name, module.export(dynamic_m=True))
    assert exit_status(model, [module.inputs([module.calls[0].with_rows(m)]) for m in (1, 2, 3, 15, 257)]) == 0


def guarded_case():
    module = Matmuls([draw("mxfp4", 64, 64, 70, swizzle=0)], constant="")
    return module.export(), [tuple(map(before_a_guard_page, module.inputs()))]


def test_the_machine_code_stops_at_a_guard_page():
    program, batches = guarded_case()
    assert exit_status(scaledmm.compile(program, threads=1), batches) == 0


@pytest.mark.parametrize(("checked", "ending"), [(True, (signal.SIGILL, signal.SIGTRAP)), (False, (signal.SIGSEGV,))])
def test_both_checks_catch_a_planted_read_past_the_end(request, monkeypatch, checked, ending):
    if checked:
        request.getfixturevalue("sanitiser")
    monkeypatch.setattr(reading, "load_padded", lambda buffer, row, at, lanes, length: buffer.load(at + row, lanes))
    program, batches = guarded_case()
    assert -exit_status(scaledmm.compile(program, threads=1), batches) in ending
