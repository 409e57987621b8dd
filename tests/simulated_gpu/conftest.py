import gc
from pathlib import Path

import pytest

from tests.simulated_gpu import simulated_gpu


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker("simulated_gpu")


@pytest.fixture(autouse=True, scope="module")
def address_space_given_back():
    """Tensors at true shapes that are left in cycles would keep later tests from forking."""
    yield
    gc.collect()


@pytest.fixture
def gpu():
    with simulated_gpu() as made:
        yield made
