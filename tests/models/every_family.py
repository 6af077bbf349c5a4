"""Each leading open family, loaded from a folder, equals stock through an engine.

This takes minutes, so pytest collects it only by name: run `make test-models`.
"""

import pytest

from tests.models.families import NAMES, tiny_family
from tests.models.test_architectures import (  # noqa: F401
    Case,
    test_chunked_and_then_from_disk,
    test_cold_on_a_hit_and_in_a_second_turn,
    test_from_the_host,
    test_preempted,
)


@pytest.fixture(scope="module", params=NAMES)
def case(request, device, tmp_path_factory):
    return Case.of(tiny_family(request.param).to(device), tmp_path_factory.mktemp("model"))
