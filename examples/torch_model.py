"""Trains a PyTorch model on a Keyrail device, and saves it as a graph that needs no PyTorch.

It needs PyTorch and scikit-learn. The model and its training loop know nothing of Keyrail.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import keyrail as kr
import keyrail.torch

HELD_OUT = 360
BATCH = 32


def new_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8 * 4 * 4, 10),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        for batch in torch.randperm(len(images))[: len(images) // BATCH * BATCH].view(-1, BATCH):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")


def run(device: str, path: Path, epochs: int) -> tuple[float, float]:
    """Returns the held-out accuracy of the model, and that of the graph read back from `path`."""
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None]
    labels = torch.tensor(digits.target)[order]

    model = new_model()
    compiled = torch.compile(model, backend="keyrail", options={"device": device})
    train(compiled, images[HELD_OUT:], labels[HELD_OUT:], epochs)
    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    with torch.no_grad():
        right = compiled.eval()(images).argmax(1) == labels

    any_batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=any_batch)
    keyrail.torch.from_exported(program).save(path)

    graph = kr.load_graph(path, device=device)
    guesses = graph(kr.from_dlpack(images).to(device)).argmax(axis=1).to("cpu")
    return right.sum().item() / HELD_OUT, (
        guesses == kr.from_dlpack(labels)
    ).sum().item() / HELD_OUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mtia")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("digits.krg"))
    arguments = parser.parse_args()
    trained, reloaded = run(arguments.device, arguments.output, arguments.epochs)
    print(f"held-out accuracy: {trained:.1%}, and {reloaded:.1%} from {arguments.output}")


if __name__ == "__main__":
    main()
