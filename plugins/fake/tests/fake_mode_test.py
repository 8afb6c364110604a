import threading

import numpy as np
import pytest

import keyrail as kr


def metadata(x):
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.readonly


def test_cuda_needs_no_plugin_and_no_memory():
    with kr.fake_mode():
        x = kr.ones((1 << 20, 1 << 20), dtype=kr.float32, device="cuda")
        y = kr.nn.gelu(x @ x.T[:, :2]).to("cuda:1")
    assert y.is_fake
    assert (y.shape, y.dtype, y.device) == ((1 << 20, 2), kr.float32, "cuda:1")
    assert "float32" in repr(y)
    assert not kr.ones(2).is_fake


def test_conversions_see_the_pretended_device():
    with kr.fake_mode():
        cpu, cuda = kr.ones(2), kr.ones(2, device="cuda")
        assert cpu.type_as(cuda).device == "cuda"
        assert cuda.to("cpu").device == "cpu"
        assert cuda.to("cuda") is cuda
        assert kr.zeros_like(cuda).device == "cuda"
        assert cpu.copy_(cuda).device == "cpu"


def test_a_host_scalar_joins_only_operators_that_say_so():
    with kr.fake_mode():
        scalar, cuda = kr.ones(()), kr.ones((), device="cuda")
        assert (scalar * cuda).device == (cuda * scalar).device == "cuda"
        for mixed in (
            lambda: kr.stack([cuda, scalar]),
            lambda: kr.ones(2) + cuda,
            lambda: kr.ones(2) @ kr.ones(2, device="cuda"),
            lambda: scalar.add_(cuda),
            lambda: cuda + kr.ones((), device="cuda:1"),
        ):
            with pytest.raises(ValueError, match="cuda:0"):
                mixed()


def test_a_real_tensor_is_never_changed():
    x = original = kr.arange(6.0).reshape(2, 3)
    with kr.fake_mode():
        x += 1
        x[0] = 9
        kr.add(x, x, out=x)
        assert x[0].is_fake
        with pytest.raises(RuntimeError, match="outside fake mode"):
            x.transpose_()
    assert x is original
    assert not x.is_fake
    assert x.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_twins_keep_identity_layout_and_sharing():
    base = kr.arange(12.0).reshape(3, 4)
    views = [base, base[::-1, 1:], kr.broadcast_to(base[1], (2, 4))]
    with kr.fake_mode() as mode:
        twins = [mode.from_tensor(view) for view in views]
        for view, twin in zip(views, twins, strict=True):
            assert twin.is_fake
            assert metadata(twin) == metadata(view)
            assert mode.from_tensor(view) is twin
            assert mode.from_tensor(twin) is twin
            assert kr.shares_storage(twin, base.T)
        assert not kr.shares_storage(twins[0], base.copy())


def test_a_twin_follows_a_change_of_layout():
    x, mode = kr.ones((2, 3)), kr.fake_mode()
    assert mode.from_tensor(x).shape == (2, 3)
    x.transpose_()
    with mode:
        assert (x + 1).shape == (3, 2)


def test_a_twin_does_not_keep_its_original_alive():
    before = kr.memory_stats("cpu")["allocated_bytes"]
    mode = kr.fake_mode()
    twin = mode.from_tensor(kr.ones(100_000))
    assert kr.memory_stats("cpu")["allocated_bytes"] <= before
    assert twin.shape == (100_000,)


def test_an_escaped_fake_turns_its_mode_on():
    with kr.fake_mode():
        fake, cuda = kr.ones((2, 3)), kr.ones(3, device="cuda")
    real = kr.zeros((2, 3))
    assert (real + fake).is_fake
    assert real.add_(fake) is real
    assert real.tolist() == [[0] * 3] * 2
    assert fake.transpose_().shape == (3, 2)
    like = kr.ones_like(cuda)
    assert like.is_fake
    assert like.device == "cuda"
    with kr.fake_mode():
        assert kr.shares_storage(fake[0], fake)


def test_small_literals_keep_their_values():
    with kr.fake_mode():
        c = kr.asarray([1.0, 2.0], device="cuda")
        c[:1].fill_(9)
        assert c.is_fake
        assert c.tolist() == [9, 2]
        assert (c * c).sum().item() == 85
        assert c[1] == 2
        with pytest.raises(IndexError):
            kr.take(kr.asarray([1]), kr.asarray([1]))
        with pytest.raises(ValueError):
            c.item()
    assert c.to("cpu").tolist() == [9, 2]


def test_a_vast_view_of_a_literal_is_not_computed_with():
    with kr.fake_mode():
        total = kr.broadcast_to(kr.asarray(1.0), (1 << 20, 1 << 20)).sum()
        assert kr.repeat(kr.asarray([1]), kr.asarray([1 << 50])).ndim == 1
        with pytest.raises(kr.DataDependentError):
            total.item()


@pytest.mark.parametrize(
    "write",
    [
        lambda c: c.add_(kr.ones(2)),
        lambda c: c[::-1][:1].copy_(kr.ones(1)),
        lambda c: c.view(kr.int64).add_(kr.ones(2, dtype=kr.int64)),
        lambda c: kr.exp(kr.ones(2), out=c),
    ],
)
def test_an_unknown_write_through_any_alias_ends_that(write):
    with kr.fake_mode():
        c = kr.asarray([1.0, 2.0])
        earlier_view, earlier_copy = c[0, ...], c.copy()
        write(c)
        assert earlier_copy.tolist() == [1, 2]
        with pytest.raises(kr.DataDependentError):
            earlier_view.item()


@pytest.mark.parametrize("read", [float, int, bool, kr.Tensor.item, kr.Tensor.tolist])
def test_other_reads_raise(read):
    real = kr.ones(())
    with kr.fake_mode():
        for x in (real, kr.ones(()), kr.asarray([1.0] * 1000).sum()):
            with pytest.raises(kr.DataDependentError, match="fake"):
                read(x)


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, memoryview, kr.Tensor.numpy])
def test_exports_raise(export):
    real = kr.ones(2)
    with kr.fake_mode():
        for x in (real, kr.ones(2)):
            with pytest.raises((kr.DataDependentError, BufferError), match="fake"):
                export(x)


def test_an_exception_leaves_the_modes_as_they_were():
    with kr.fake_mode():
        with pytest.raises(ValueError), kr.fake_mode():
            kr.ones(2) + kr.ones(3)
        assert kr.ones(2).is_fake
    assert not kr.ones(2).is_fake


@pytest.mark.parametrize("wrap", [lambda f: f, kr.functionalize, kr.make_graph])
def test_a_failure_under_other_modes_or_on_an_escaped_fake_leaves_none_on(wrap):
    def fails(x):
        with kr.fake_mode():
            return kr.stack([x, x[1:]])

    with kr.fake_mode():
        fake = kr.ones(3)
        with pytest.raises(ValueError, match="stack"):
            wrap(fails)(fake)
        assert kr.ones(2).is_fake
    with pytest.raises(ValueError, match="stack"):
        wrap(lambda x: kr.stack([x, x[1:]]))(fake)
    assert kr.ones(2).numpy().tolist() == [1, 1]


def test_the_mode_belongs_to_its_thread():
    seen = []
    with kr.fake_mode():
        thread = threading.Thread(target=lambda: seen.append(kr.ones(2).tolist()))
        thread.start()
        thread.join()
    assert seen == [[1, 1]]
