"""Trains one network on several processes: `mpirun -n 2 python examples/data_parallel.py`.

Each rank takes a share of every batch. MPI reads and writes the tensors' own memory.
"""

import argparse
import math

from mpi4py import MPI

import keyrail as kr
from keyrail import nn

FEATURES, HIDDEN, CLASSES = 16, 32, 4
SHAPES = [(HIDDEN, FEATURES), (HIDDEN,), (CLASSES, HIDDEN), (CLASSES,)]
BATCH = 100
RATE = 0.5


def parts_of(flat: kr.Tensor) -> list[kr.Tensor]:
    """A view for each parameter, so that one message carries them all."""
    parts, start = [], 0
    for shape in SHAPES:
        parts.append(flat[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return parts


def draw_batch(rng: kr.random.Generator) -> tuple[kr.Tensor, kr.Tensor]:
    """Points whose class is the largest of their first coordinates."""
    x = rng.standard_normal((BATCH, FEATURES), dtype=kr.float32)
    return x, x[:, :CLASSES].argmax(axis=1)


def train(world: MPI.Intracomm, steps: int) -> tuple[kr.Tensor, list[float]]:
    """Returns the weights, and the loss of each step. Every rank gets the same."""
    weights = kr.zeros(sum(map(math.prod, SHAPES)), dtype=kr.float32)
    if world.rank == 0:
        weights.normal_(0, 0.2, generator=kr.random.default_rng(0))
    world.Bcast(weights)

    gradients = kr.zeros_like(weights)
    params = [part.detach().requires_grad_() for part in parts_of(weights)]
    for param, gradient in zip(params, parts_of(gradients), strict=True):
        param.grad = gradient  # The backward pass adds to it in place.

    rng = kr.random.default_rng(1)
    losses = []
    for _ in range(steps):
        x, labels = (whole[world.rank :: world.size] for whole in draw_batch(rng))
        logits = nn.linear(nn.relu(nn.linear(x, *params[:2])), *params[2:])
        # A sum, and not a mean, since the shares need not be equal.
        loss = nn.cross_entropy(logits, labels, reduction="sum") / BATCH
        gradients.fill_(0)
        loss.backward()
        world.Allreduce(MPI.IN_PLACE, gradients)
        weights -= RATE * gradients
        losses.append(world.allreduce(loss.item()))
    return weights, losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="data_parallel", description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", metavar="FILE", help="write the weights there, as raw float32")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    world = MPI.COMM_WORLD
    # The ranks on one machine share its cores.
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
    kr.set_num_threads(max(1, kr.get_num_threads() // neighbours))

    weights, losses = train(world, options.steps)
    if world.rank == 0:
        print(f"ranks: {world.size}, loss: {losses[0]:.3f} at first and {losses[-1]:.3f} at last")
        if options.save:
            with open(options.save, "wb") as file:
                file.write(memoryview(weights))


if __name__ == "__main__":
    main()
