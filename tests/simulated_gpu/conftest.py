from pathlib import Path

import pytest

from tests.simulated_gpu import simulated_gpu


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker("simulated_gpu")


@pytest.fixture
def gpu():
    with simulated_gpu() as made:
        yield made
