"""What goes on beside IREE's compiler, what is kept of its work, and what a terminal shows meanwhile."""

import gc
import io
import sys
import time
from pathlib import Path

import pytest
import torch

import scaledmm
from scaledmm.core import progress
from scaledmm.driver import iree_compile
from scaledmm.runtime.artifact.manifest import MODULE

X = torch.linspace(-1, 1, 8)


class Shifted(torch.nn.Module):
    def __init__(self, weight, factor=2):
        super().__init__()
        self.weight, self.factor = torch.nn.Buffer(weight), factor

    def forward(self, x):
        return x * self.factor + self.weight


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_another_program_or_a_damaged_entry_needs_iree_again(cache, monkeypatch):
    runs, real = [], iree_compile.compile_module
    monkeypatch.setattr(iree_compile, "compile_module", lambda *given: (runs.append(None), real(*given))[1])

    def runs_after(module):
        torch.testing.assert_close(scaledmm.compile(module, (X,))(X), module(X))
        return len(runs)

    assert [runs_after(Shifted(X.exp())), runs_after(Shifted(X.cos()))] == [1, 1]
    (kept,) = cache.glob(f"*/{MODULE}")
    kept.write_bytes(kept.read_bytes()[::-1])
    assert [runs_after(Shifted(X.sin())), runs_after(Shifted(X.sin(), factor=3))] == [2, 3]


def test_a_fault_in_a_weight_ends_the_compiler_that_runs_beside_it(tmp_path, monkeypatch, cache):
    compiler, started = tmp_path / "compiler", tmp_path / "pid"
    compiler.write_text(f"#!/bin/sh\necho $$ > {started}.new; mv {started}.new {started}; exec sleep 600\n")
    compiler.chmod(0o700)
    monkeypatch.setattr(iree_compile, "_compiler", lambda: compiler)

    def advance(*_):
        while not started.exists():
            time.sleep(0.01)
        raise MemoryError

    monkeypatch.setattr(progress.Progress, "advance", advance)
    with pytest.raises(MemoryError):
        scaledmm.compile(Shifted(X), (X,))
    assert not Path(f"/proc/{int(started.read_text())}").exists()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_only_a_terminal_shows_progress(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_DELAY", 0)
    threshold = gc.get_threshold()
    scaledmm.compile(Shifted(X), (X,))
    lines = [line for line in sys.stderr.getvalue().split("\r") if "%" in line]
    if stream is Terminal:
        stages = list(dict.fromkeys(line[:16].strip() for line in lines))
        assert stages == ["", "tracing", "lowering", "checking sizes", "writing weights", "compiling"]
        assert sys.stderr.getvalue().endswith(" \r"), "the bar is not wiped"
    else:
        assert not lines
    assert gc.get_threshold() == threshold
