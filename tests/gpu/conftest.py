import pytest
from gpu_helpers import SMALL
from helpers import load


@pytest.fixture(scope="session")
def small(checkpoint):
    """The folder of `tiny` with four layers."""
    return checkpoint(**SMALL)


@pytest.fixture(scope="session")
def on_cpu(small):
    return load(small)
