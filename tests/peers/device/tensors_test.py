"""Making, moving, viewing, writing and storing tensors on the device."""

import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import keyrail as kr
import keyrail.torch
from keyrail.torch import to_keyrail, to_torch

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64]


def same_as_cpu(program, device):
    ours, theirs = program(device), program("cpu")
    assert_close(ours, theirs, check_device=False)
    for a, b in zip(ours, theirs, strict=True):
        assert (a.device, a.stride(), a.storage_offset()) == (
            device,
            b.stride(),
            b.storage_offset(),
        )


def test_each_device_has_an_index():
    names = ["cpu", "mtia:0", "mtia:1", "acme"]
    devices = list(map(keyrail.torch.device, names))
    assert {x.type for x in devices} == {"keyrail"} and len(set(devices)) == len(names)
    assert keyrail.torch.device("mtia") == devices[1]
    x = torch.arange(6.0).reshape(2, 3).t()
    moved = x
    for name, device in zip(names, devices, strict=True):
        moved = moved.to(device) + 1
        assert to_keyrail(moved).device == kr.Device(name)
    assert_close(moved.cpu(), x + len(names))
    with pytest.raises(kr.DeviceError, match="nowhere"):
        keyrail.torch.device("nowhere")
    with pytest.raises(RuntimeError, match="no device keyrail:99"):
        torch.ones(1, device="keyrail:99")
    with pytest.raises(ValueError, match="not cuda:1"):
        torch.keyrail.get_device_name("cuda:1")


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_copies_convert_as_on_the_cpu(device):
    values = torch.tensor([[0.0, 1.5, 2.0], [3.25, 100.0, 7.0]])
    for source in DTYPES:
        x = values.to(source).t()
        for target in DTYPES:
            expected = x.to(target)
            assert_close(x.to(device, target).cpu(), expected)
            assert_close(x.to(device).to("cpu", target), expected)
        assert_close(x.to(device).float().cpu(), x.float())


def test_a_dtype_that_keyrail_lacks_is_stored_and_falls_back(device):
    x = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fnuz).to(device)
    assert x.clone().float().tolist() == [0.5, -2.0]
    with kr.no_fallback(), pytest.raises(kr.DeviceError):
        x.float()


def test_misaligned_host_memory_is_read_and_written(device):
    host = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    host.copy_(torch.arange(4.0).to(device))
    assert host.tolist() == host.to(device).tolist() == [0, 1, 2, 3]


def test_views_and_writes(device):
    def program(where):
        x = torch.arange(24.0, device=where).reshape(2, 3, 4)
        row, column, windows = x[1, 1:], x.permute(2, 0, 1)[2], x.unfold(2, 2, 1)
        row.mul_(2)
        column += row[0, :3]
        x.diagonal(0, 1, 2).fill_(-1)
        x[0, [0, 2], 1] = 50
        x[x > 40] = 7
        x[1, 0, :1].expand(5).zero_()
        x.view(torch.int32)[0, 0, 0] = 0
        x[:, 1:].copy_(x[:, :1].clone())
        torch.add(x[0], 1, out=x[1])
        return x, row, column, windows, x.transpose(0, 2) + 1, x[:, ::2].clone()

    same_as_cpu(program, device)


def test_pending_signs(device):
    def program(where):
        x = torch.tensor([[1 + 2j, 3 - 1j], [0.5j, 2]], device=where)
        y, z = torch.zeros_like(x), torch.zeros_like(x)
        y.conj().copy_(x)
        z.conj().copy_(x.cpu())
        x.conj().imag.mul_(2)
        return x, y, z, x.mH @ x, x.conj().imag + 1, x.conj().cpu().to(where).resolve_conj()

    same_as_cpu(program, device)


def test_channels_last_is_kept(device):
    def program(where):
        x = torch.arange(24.0).reshape(2, 3, 2, 2).to(where, memory_format=torch.channels_last)
        weight = torch.ones(4, 3, 2, 2, device=where)
        return x.relu(), torch.conv2d(x, weight[..., :1, :1]), x.mean((2, 3), keepdim=True)

    same_as_cpu(program, device)


def test_resizing_keeps_elements_and_views(device):
    x = torch.arange(4.0, device=device)
    view = x[1:3]
    x.resize_(2, 500)[1].fill_(9)
    view += 10
    assert x[0, :4].tolist() == [0, 11, 12, 3] and x[1, -1] == 9
    out = torch.empty(0, device=device)
    assert torch.nonzero(x[0, :4], out=out.long()).tolist() == [[1], [2], [3]]
    assert torch.cumsum(view, 0, out=out) is out and out.tolist() == [11, 23]
    assert x.set_().shape == (0,) and view.tolist() == [11, 12]


def test_a_tensor_whose_storage_shrank_is_refused(device):
    x = torch.ones(100, device=device)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError):
        x.sum()
    x.untyped_storage().resize_(400)
    assert x.fill_(1).sum() == 100


def test_a_slice_of_a_storage(device):
    x = torch.arange(8, dtype=torch.uint8, device=device)
    part = x.new_empty(0).set_(x.untyped_storage()[2:5])
    del x
    assert part.tolist() == [2, 3, 4]


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_duplicates_are_separate(device, duplicate):
    x = torch.arange(6.0, device=device)
    first, view, empty = duplicate([x, x[2:], x[:0]])
    x.zero_()
    assert (first.device, first.tolist(), view.tolist()) == (device, [*range(6)], [2, 3, 4, 5])
    assert empty.shape == (0,)


def test_a_saved_file_opens_on_the_cpu(device):
    model = torch.nn.Linear(2, 2)
    expected = copy.deepcopy(model.state_dict())
    assert_close(saved_and_loaded(model.to(device).state_dict(), map_location="cpu"), expected)


@kr.no_fallback()
def test_printing(device):
    x = torch.tensor([1.5, float("nan")], device=device, requires_grad=True)
    assert repr(x) == f"tensor([1.5000,    nan], device='{device}', requires_grad=True)"
    large = torch.arange(5000.0).reshape(50, 100)
    assert re.findall(r"\d+\.", str(large.to(device))) == re.findall(r"\d+\.", str(large))
    assert f"{x[0]:.1f}" == "1.5"


def test_both_libraries_share_the_memory(device):
    theirs = torch.zeros(2, 3, device=device)
    ours = to_keyrail(theirs[:, 1:])
    ours += 1
    back = to_torch(ours)
    back[0] *= 5
    del ours
    assert theirs.tolist() == [[0, 5, 5], [0, 1, 1]]
    assert back.device == device and back.data_ptr() == theirs[:, 1:].data_ptr()


def test_memory_of_numpy_is_shared_too():
    array = np.zeros(3, np.float32)
    to_torch(kr.from_dlpack(array)).add_(2)
    to_keyrail(torch.from_numpy(array)).add_(1)
    assert array.tolist() == [3, 3, 3]


def test_what_cannot_be_shared_is_refused(mtia):
    x = kr.arange(3.0)
    for unfit in x[::-1], kr.broadcast_to(x, (2, 3)):
        with pytest.raises(ValueError, match="copy"):
            to_torch(unfit)
    with kr.fake_mode(), pytest.raises(kr.DataDependentError):
        to_torch(kr.ones(2))
    with pytest.raises(ValueError, match="clone"):
        to_keyrail(torch.tensor([1j], device=mtia).conj())
    with pytest.raises(TypeError, match="cpu"):
        torch.ones(1, device=mtia).numpy()
    with pytest.raises((BufferError, ValueError, RuntimeError)):
        kr.from_dlpack(torch.ones(1, device=mtia))
