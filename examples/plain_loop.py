"""Negative views and diversity regularization in a PyTorch loop: python examples/plain_loop.py IMAGE_DIRECTORY"""

import sys

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import vitproof


def fit(model, dataset, epochs=3, lr=1e-4):
    objective = vitproof.Objective(model, recipe="diverse", negative={"loss": "uniform"})
    optimizer = torch.optim.AdamW(objective.parameters(), lr)
    for _ in range(epochs):
        for images, labels in DataLoader(dataset, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            objective(images, labels).loss.backward()
            optimizer.step()


def main():
    dataset = ImageFolder(sys.argv[1])
    model = timm.create_model("vit_tiny_patch16_224", pretrained=True, num_classes=len(dataset.classes))
    dataset.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=True)
    fit(model, dataset)


if __name__ == "__main__":
    main()
