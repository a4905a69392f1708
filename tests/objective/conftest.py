import pytest
import torch


@pytest.fixture
def images():
    return torch.randn(8, 3, 32, 32)


@pytest.fixture
def labels():
    """The class indices of `images`. Six of the eight have another image of the same class."""
    return torch.tensor([0, 0, 1, 1, 2, 3, 4, 4])


@pytest.fixture
def create_generator():
    """A function that returns a new generator with the same seed on every call."""
    return lambda: torch.Generator().manual_seed(3)
