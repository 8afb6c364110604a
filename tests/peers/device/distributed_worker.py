"""One of the two processes of distributed_test.py: distributed_worker.py RANK FOLDER"""

import contextlib
import copy
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import keyrail as kr
import keyrail.torch


def collectives(device, rank):
    """The results of each, as lists."""

    def mine(count=4):
        return (torch.arange(count) + 10.0 * rank).to(device)

    def room(count=4):
        return torch.full([count], -1.0).to(device)

    found, other = {}, 1 - rank
    dist.all_reduce(found.setdefault("all_reduce", mine()))
    dist.all_reduce(found.setdefault("max", mine()), dist.ReduceOp.MAX)
    dist.broadcast(found.setdefault("broadcast", mine().requires_grad_()), 1)
    dist.reduce(total := mine(), 0)
    found["reduce"] = total if rank == 0 else []
    dist.all_gather(found.setdefault("all_gather", [room(), room()]), mine())
    dist.all_gather_into_tensor(found.setdefault("into_tensor", room(8)), mine())
    dist.gather(mine(), found.setdefault("gather", [room(), room()]) if rank == 0 else None)
    dist.scatter(found.setdefault("scatter", room()), [room(), mine()] if rank == 0 else None)
    dist.reduce_scatter_tensor(found.setdefault("reduce_scatter", room(2)), mine())
    dist.all_to_all_single(found.setdefault("all_to_all", room()), mine())
    with torch.inference_mode():
        dist.all_reduce(found.setdefault("inference", mine()))

    if rank == 0:
        dist.send(mine(), 1)
    else:
        assert dist.recv(found.setdefault("recv", room())) == 0
    exchange = [(dist.irecv, found.setdefault("irecv", room())), (dist.isend, mine())]
    for work in dist.batch_isend_irecv([dist.P2POp(*pair, other) for pair in exchange]):
        work.wait()

    # The second process joins in only after the first has gone on, so this cannot block.
    if rank == 1:
        dist.recv(room(), 0)
    work = dist.all_reduce(mine(), async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(mine(), 1)
    found["future"] = work.get_future().wait()
    assert work.wait(timedelta(seconds=60)) and work.is_completed()
    dist.barrier()

    assert {x.device for x in torch.utils._pytree.tree_leaves(found)} == {device}
    dist.all_gather_object(found.setdefault("objects", [None, None]), {"x": mine()})
    return torch.utils._pytree.tree_map(torch.Tensor.tolist, found)


def check_collectives(device, rank):
    expected = collectives(torch.device("cpu"), rank)
    assert expected["all_reduce"] == [10, 12, 14, 16]
    assert collectives(device, rank) == expected


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.register_buffer("shift", torch.randn(4))

    def forward(self, x):
        return self.second(self.first(x).tanh() + self.shift).square().mean()


def check_data_parallel(device, rank, **options):
    torch.manual_seed(0)
    data, alone = torch.randn(3, 2, 2, 3, 4), Network()  # Steps, parts of a step, and processes.
    alone.unused.requires_grad_(options.get("find_unused_parameters", False))
    model = copy.deepcopy(alone)
    for x in model.state_dict().values():
        x.add_(rank)  # They have to be replaced by the first process's.
    parallel = DistributedDataParallel(model.to(device), bucket_cap_mb=1e-5, **options)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, parallel)]
    for parts in data:
        for is_last, x in enumerate(parts):
            alone(x).backward()
            with contextlib.nullcontext() if is_last else parallel.no_sync():
                parallel(x[rank].to(device)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        model.shift.add_(rank)
    model.shift.sub_(rank)
    assert_close(model.state_dict(), alone.state_dict(), check_device=False)
    assert len(parallel.reducer._get_zeros_like_grad_buckets()) > 1


def main(rank, folder):
    def start(name, backend):
        store = f"file://{folder}/{name}"
        dist.init_process_group(backend, store, timedelta(seconds=120), world_size=2, rank=rank)

    start("before", "gloo")
    device = keyrail.torch.device(f"mtia:{rank}")
    check_collectives(device, rank)
    dist.destroy_process_group()
    for backend in None, "gloo":
        start(f"after-{backend}", backend)
        with kr.no_fallback():
            check_collectives(device, rank)
        dist.destroy_process_group()

    start("training", "gloo")
    with kr.no_fallback():
        check_data_parallel(device, rank)
        check_data_parallel(device, rank, find_unused_parameters=True)
        check_data_parallel(device, rank, gradient_as_bucket_view=True, device_ids=[device])
    check_data_parallel(torch.device("cpu"), rank, find_unused_parameters=True)

    if rank == 0:  # The other has left by now, or soon will.
        with pytest.raises(RuntimeError, match=r"Connection (closed|reset) by peer"):
            dist.all_reduce(torch.ones(4).to(device))
    dist.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    # Older releases of PyTorch have only these names.
    warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor` is deprecated")
    main(int(sys.argv[1]), sys.argv[2])
