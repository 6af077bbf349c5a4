import os

import pytest


@pytest.fixture(autouse=True, scope="module")
def default_ucx():
    """Without the developer's own settings, UCX stays on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("UCX_", "NIXL_"))]:
            patch.delenv(name)
        yield
