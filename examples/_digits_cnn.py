"""Stands in for a CNN that somebody gave you as an .onnx file."""

import warnings

import torch
from sklearn.datasets import load_digits
from torch import nn


def digits(first=0, last=9):
    """Training images and labels, then held-out ones. The labels count from 0."""
    data = load_digits()
    images, labels = torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)
    wanted = (labels >= first) & (labels <= last)
    images, labels = images[wanted], labels[wanted] - first
    held_out = torch.arange(len(labels)) % 4 == 0
    return images[~held_out], labels[~held_out], images[held_out], labels[held_out]


def train(network, images, labels, epochs):
    optimiser = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], 5e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(32):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimiser.step()


def accuracy(network, images, labels):
    with torch.no_grad():
        return (network(images).argmax(1) == labels).float().mean().item()


def write_cnn(path, images, labels, epochs, any_batch=True):
    """Train a CNN in torch and export it, for any number of images or for one."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, int(labels.max()) + 1),
    )
    train(network, images, labels, epochs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["image"], "output_names": ["logits"]}
        names["dynamic_axes"] = {"image": {0: "batch"}} if any_batch else None
        torch.onnx.export(network.eval(), (images[:1],), str(path), dynamo=False, **names)
    return path
