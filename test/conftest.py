import gc

import iree.runtime
import pytest
import torch
from support import expectations

from scaledmm.driver import passes


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache of compiled models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def well_formed_stages():
    """Any compile may stop after a stage, and only IR that verifies can be read again."""
    run_stage = passes.run_stage

    def verified(stage, program, options):
        run_stage(stage, program, options)
        assert stage == "torch" or program.module.operation.verify()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes, "run_stage", verified)
        yield


@pytest.fixture(scope="session")
def vulkan():
    try:
        found = iree.runtime.get_driver("vulkan").query_available_devices()
    except (RuntimeError, ValueError):
        found = []
    if not found:
        pytest.skip("no Vulkan device; Debian's mesa-vulkan-drivers has one that needs no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test whose comparisons could hardly fail. See support/expectations.py."""
    assert_close = torch.testing.assert_close

    def recording(actual, expected, **options):
        expectations.record(expected)
        assert_close(actual, expected, **options)

    expectations.compared.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.testing, "assert_close", recording)
        yield
    if expectations.compared and not item.get_closest_marker("edge_values"):
        expectations.assert_finite_and_distinct(
            torch.cat(expectations.compared), "the test, which lacks the mark edge_values"
        )


def pytest_itemcollected(item):
    if "vulkan" in item.fixturenames:
        item.add_marker("vulkan")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """`always("a")` marks each case of a test as exhaustive, except those whose ids hold "a"."""
    items = yield
    for item in items if isinstance(items, list) else ():
        if always := item.get_closest_marker("always"):
            for text in always.args:
                assert any(text in each.callspec.id for each in items), f"{item.originalname} has no case {text}"
            if not any(text in item.callspec.id for text in always.args):
                item.add_marker("exhaustive")
    return items


def pytest_collection_finish():
    """Tracing makes many objects, and each collection of them would visit all of torch and transformers again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or IREE's bindings report a leak
