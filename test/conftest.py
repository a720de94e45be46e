import iree.runtime
import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache of compiled models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def vulkan():
    try:
        found = iree.runtime.get_driver("vulkan").query_available_devices()
    except (RuntimeError, ValueError):
        found = []
    if not found:
        pytest.skip("no Vulkan device; Debian's mesa-vulkan-drivers has one that needs no GPU")


def pytest_itemcollected(item):
    if "vulkan" in item.fixturenames:
        item.add_marker("vulkan")
