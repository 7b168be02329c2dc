import pytest
from gpu_helpers import SMALL, SMALL_K31
from helpers import load


@pytest.fixture(scope="session")
def small(checkpoint):
    """The folder of `tiny` with four layers."""
    return checkpoint(**SMALL)


@pytest.fixture(scope="session")
def on_cpu(small):
    return load(small)


@pytest.fixture(scope="session")
def small_k31(checkpoint):
    """The folder of `small` with an indexer."""
    return checkpoint(**SMALL_K31)


@pytest.fixture(scope="session")
def k31_on_cpu(small_k31):
    return load(small_k31, backend="torch")
