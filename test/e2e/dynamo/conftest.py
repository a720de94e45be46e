import io
import logging

import pytest
import torch

from scaledmm.driver import iree_compile
from scaledmm.dynamo import modules


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def _recorded(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (calls.append(args[0]), original(*args))[1])
    return calls


@pytest.fixture
def builds(monkeypatch):
    """An entry for each time that a piece is lowered and its weights are packed."""
    return _recorded(monkeypatch, modules, "compile_graph")


@pytest.fixture
def iree_runs(monkeypatch, tmp_path):
    """An entry for each run of IREE's compiler, starting from an empty cache."""
    monkeypatch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path))
    return _recorded(monkeypatch, iree_compile, "compile_module")


@pytest.fixture
def log():
    logger, handler = logging.getLogger("scaledmm"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler.stream
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
