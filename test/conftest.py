import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache of compiled models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCALEDMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
