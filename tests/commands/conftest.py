import pytest
from samples import create_tiny_model, save_model


@pytest.fixture(scope="session")
def untrained_model_directory(tmp_path_factory):
    """A model with random weights, whose eight class names include those of `image_directory`."""
    class_names = ["red", "pink", "green", "gray", "blue", "brown", "black", "white"]
    model = create_tiny_model("plain", len(class_names))
    return save_model(model, tmp_path_factory.mktemp("untrained-model"), label_names=class_names)
