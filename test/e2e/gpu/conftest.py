import iree.runtime
import pytest


@pytest.fixture(scope="session")
def vulkan():
    try:
        found = iree.runtime.get_driver("vulkan").query_available_devices()
    except (RuntimeError, ValueError):
        found = []
    if not found:
        pytest.skip("no Vulkan device; Debian's mesa-vulkan-drivers has one that needs no GPU")
