"""Expressions that between them use all of Core ATen, and the tensors that they name."""

import torch

generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=generator)


nan, inf = float("nan"), float("inf")
TENSORS = {
    "x": floats(3, 4),
    "y": floats(3, 4),
    "v": floats(4),
    "s": floats(),
    "positive": floats(3, 4).abs() + 0.5,
    "unit": floats(3, 4).tanh() * 0.9,
    "square": floats(2, 3, 3) + 3 * torch.eye(3),
    "cube": floats(2, 3, 4),
    "line": floats(2, 4, 7),
    "image": floats(2, 4, 7, 6),
    "last": floats(2, 4, 7, 6).contiguous(memory_format=torch.channels_last),
    "volume": floats(2, 4, 5, 4, 5),
    "w1": floats(4, 2, 3),
    "w2": floats(4, 2, 3, 2),
    "w3": floats(4, 2, 2, 3, 2),
    "q": floats(2, 4, 5, 8),
    "k": floats(2, 2, 6, 8),
    "grid": floats(2, 3, 5, 2),
    "none": floats(0, 4),
    "odd": torch.tensor([nan, -inf, -2.5, -0.0, 0.5, 2.5, 2.5, inf]),
    "gappy": floats(6, 8)[1::2, ::2],
    "half": floats(3, 4).half(),
    "brain": floats(3, 4).bfloat16(),
    "double": floats(3, 4).double(),
    "double0": floats().double(),
    "z": torch.complex(floats(3, 4), floats(3, 4)),
    "i": torch.tensor([[-7, 5, 1, -1], [2, -2, 9, 4], [3, 3, -4, 8]]),
    "j": torch.tensor([2, -3, 1, 4], dtype=torch.int32),
    "long0": torch.tensor(3),
    "big": torch.tensor([2**60 + 1, 2**60 + 3, 1, -5]),
    "byte": torch.tensor([0, 7, 200, 255], dtype=torch.uint8),
    "char": torch.tensor([-128, -1, 3, 127], dtype=torch.int8),
    "mask": floats(3, 4) > 0,
    "flags": torch.tensor([True, False, False, True]),
    "rows": torch.tensor([2, 0, 2, 1]),
    "labels": torch.tensor([3, -100, 0]),
    "places": torch.tensor([[0, 2, 0], [1, 2, 0]]),
    "distinct": torch.tensor([[0, 2, 1], [1, 0, 2]]),
    "offsets": torch.tensor([0, 1, 1]),
    "wild": torch.tensor([nan, inf, -inf, -1.0, 300.7, -200.0, 7e4, 3e9, -3e9, 1e19, 1e30]),
}


def lines(text):
    """A line that is indented further continues the one before."""
    return [line.strip() for line in text.strip().replace("\n        ", " ").splitlines()]


# Their gradients are compared too.
DIFFERENTIABLE = lines("""
    torch.cdist(x[None], cube[:0], 2.5), torch.cdist(x[None], cube[:, :0], 1)
    x.take(long0), x.t().take(i), s.take(long0 * 0), x.put(long0, s), s.put(long0 * 0, s * 2)
    x.abs(), -x, x.exp(), x.expm1(), x.sin(), x.cos(), unit.tan(), x.sinh(), x.cosh(), x.tanh()
    unit.asin(), unit.acos(), x.atan(), x.asinh(), (positive + 1).acosh(), unit.atanh(), x.erf()
    positive.log(), positive.log2(), positive.log10(), positive.log1p(), positive.sqrt()
    positive.rsqrt(), positive.reciprocal(), x.exp2(), x.erfc(), x.sigmoid(), x.relu()
    x + v, torch.add(x, y, alpha=2), torch.sub(x, s, alpha=-3), 2 - x, x * y, x / positive,
        3 / positive
    x**2, x**3, positive**-0.5, positive**-2, positive**1.7, positive**y, 2**x
    x.atan2(y), x.hypot(y), x.maximum(v), x.minimum(v), x.logaddexp(y), x.copysign(y),
        x.lerp(y, 0.3)
    x.remainder(y), x.fmod(y), x.clamp(-0.5, 0.2), x.clamp(max=v), x.clamp_min(0.1)
    F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x, 0.7), F.leaky_relu(x, 0.2)
    F.hardtanh(x), F.softplus(x), F.mish(x), F.hardswish(x), F.glu(x), F.prelu(x, v),
        F.logsigmoid(x)
    torch.where(mask, x, v), x.masked_fill(mask, 2.0), x.masked_fill(flags, s),
        (positive * 4).lgamma()
    x.sum(), x.sum(1), cube.sum((0, -1), keepdim=True), s.sum(0), x.mean(), cube.mean((1, 2)),
        none.sum(0)
    x.amax(), x.amin(1), x.max(0), x.min(1, keepdim=True), x.max(), s.max(0), cube.logsumexp(1)
    x.var(), x.var(1, correction=0), x.std(0), torch.var_mean(cube, (0, 2)), x.norm(dim=1),
        x.norm(1)
    x.cumsum(1), s.cumsum(0), x.cummax(1), x.cummin(0), x.logcumsumexp(1)
    x.sort(), x.sort(dim=0, descending=True, stable=True), x.topk(2), x.topk(1, 0, largest=False)
    x.kthvalue(2), x.median(1)
    x.view(2, 6) * 2, x.t() * 2, cube.permute(2, 0, 1).reshape(-1), v.expand(2, 3, -1) * 2
    x[None, 1:, -1] * 2, cube[:, ::2, 1:100] * 2, x.unsqueeze(1).squeeze() * 2,
        x[:1].squeeze((0, 1)) * 2
    [t * 2 for t in (*x.split(3, 1), *x.split([1, 2]), *x.unbind(1), *x.chunk(2))]
    cube.diagonal(1, 1, 2) * 2, x.unfold(1, 2, 1) * 2, x.flip(0, 1), x.roll(1, 1), x.repeat(2, 1, 2)
    (x.t() * 2).as_strided((2, 3), (1, 4), 1) * 2, x.tril(), x.triu(1), v.diag(), x.trace()
    torch.cat([x, none, y]), torch.cat([x, torch.empty(0), y], -1), torch.stack([x, y], 1)
    x.slice_scatter(y[:, :2], 1, 1, 4, 2), x.select_scatter(v, 0, -1), x.diagonal_scatter(v[1:], 1)
    F.pad(x, (1, -2, 0, 2), value=3.0), F.pad(image, (2, 1, 0, 3), "reflect"),
        F.pad(line, (2, 1), "reflect")
    F.pad(image, (2, 1, 0, 3), "replicate"), F.pad(image, (1, 1, 2, 0), "circular")
    F.pad(volume, (1, 0, 2, 1, 0, 1), "reflect"), F.pad(volume, (1, 0, 2, 1, 0, 1), "replicate")
    x[rows], x[:, -rows], cube[places % 2, :, places], cube[:, places, rows[:3]],
        x.index_select(1, rows)
    x.gather(0, places), x.gather(1, places), x.take(rows), x.index_add(0, rows[:3], y, alpha=2)
    x.scatter(0, distinct, y[:2, :3]), x.scatter(1, places, 2.0),
        x.scatter_add(0, places, y[:2, :3])
    [x.scatter_reduce(0, places, y[:2, :3], r) for r in ("sum", "mean", "amax", "amin")]
    x.index_put((rows[1:],), v), x.index_put((rows,), v, accumulate=True),
        x.index_put((mask,), s.detach())
    x.index_copy(0, rows[1:], y), x.index_fill(1, rows, 2.0), x.masked_scatter(flags, y)
    x @ y.t(), x @ v, v @ v, cube @ cube.mT, F.linear(cube, x, v[:3]), v.outer(v)
    torch.addmm(s, x, y.t(), beta=0.5, alpha=2), torch.baddbmm(v[:3], cube, cube.mT), none @ x.t()
    torch.einsum("bij,kj->bik", cube, x), F.bilinear(x[:, :3], y, cube),
        torch.addbmm(s, cube, cube.mT)
    torch.cdist(x, y, 1.0), torch.cdist(x, y[:2]), torch.cdist(x, y, float("inf")),
        F.pdist(x.t(), 3.0)
    x.softmax(0), x.log_softmax(1), s.softmax(0), F.normalize(x), torch._weight_norm(x, y[:, :1])
    F.layer_norm(cube, (4,), v, v * 2), F.layer_norm(cube, (3, 4), x), F.rms_norm(cube, (4,), v)
    F.group_norm(image, 2, v, v * 2), F.group_norm(last, 1), F.instance_norm(line, weight=v)
    F.batch_norm(image, None, None, v, v * 2, True),
        F.batch_norm(last, v.detach(), v.detach() ** 2, v)
    F.conv1d(line, w1, v, 2, 1, 1, 2), F.conv1d(line[:, :2], w1, padding="same", dilation=2)
    F.conv2d(image, w2, v, (2, 3), (1, 0), (1, 2), 2), F.conv2d(last[:, 2:], w2, None, 1, 3)
    F.conv3d(volume, w3, v, (2, 1, 2), 1, (2, 1, 1), 2)
    F.conv_transpose1d(line, w1, v, 3, 1, 2, 2), F.conv_transpose2d(image, w2, v[:2], 2, (3, 0), 1)
    F.conv_transpose2d(image, w2, None, 1, 1, 1, 2, 2), F.conv_transpose3d(volume, w3, None, 2, 1)
    F.max_pool2d(image, 3, 2, 1), F.max_pool2d(last, 2, None, 1, 2, True, True),
        F.max_pool1d(line, 2)
    F.max_pool3d(volume, 2, (1, 2, 2), 1, (2, 1, 1), True, True),
        F.adaptive_max_pool2d(image, (3, 4), True)
    F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(last, (2, 3), 2, 1, True, False),
        F.avg_pool1d(line, 2)
    F.avg_pool2d(image, 2, divisor_override=3), F.avg_pool3d(volume, 3, 2, 1, True, False)
    F.adaptive_avg_pool2d(image, (3, 4)), F.adaptive_avg_pool2d(image, (1, 2)),
        F.adaptive_avg_pool1d(line, 9)
    F.adaptive_avg_pool3d(volume, (2, 3, 2)), F.adaptive_max_pool3d(volume, 2)
    F.interpolate(image, scale_factor=2), F.interpolate(line, 5, mode="nearest-exact")
    F.interpolate(image, (9, 4), mode="bilinear"),
        F.interpolate(line, 9, mode="linear", align_corners=True)
    F.fold(F.unfold(image, 2, 1, 1, 2), (7, 6), 2, 1, 1, 2), F.pixel_shuffle(image, 2)
    F.grid_sample(image, grid, align_corners=False)
    F.grid_sample(image, grid, "nearest", "border", True),
        F.grid_sample(image, grid, "bilinear", "reflection", False)
    F.embedding(places, x), F.embedding(rows, x, padding_idx=0, scale_grad_by_freq=True)
    [F.embedding_bag(rows, x, offsets, mode=m, padding_idx=1) for m in ("sum", "mean", "max")]
    F.embedding_bag(rows, x, offsets, mode="sum", per_sample_weights=v), F.embedding_bag(places, x)
    F.scaled_dot_product_attention(q, q * 2, -q, is_causal=True),
        F.scaled_dot_product_attention(x, y, y)
    F.scaled_dot_product_attention(q, k, -k, torch.arange(30).view(5, 6) > 7, scale=0.3,
        enable_gqa=True)
    F.cross_entropy(x, labels), F.cross_entropy(x, labels, v.detach().abs(), label_smoothing=0.1)
    F.mse_loss(x, y), F.l1_loss(x, y), F.huber_loss(x, y), F.kl_div(x, positive, reduction="sum")
    F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        F.binary_cross_entropy(x.sigmoid(), mask.float())
    torch.fft.irfft(torch.fft.rfft(x) * 2, norm="ortho"), torch.fft.fft2(x).abs(), square.inverse()
    torch.view_as_real(torch.view_as_complex(cube.view(2, 3, 2, 2)) * torch.polar(s.abs(), v[:2]))
    x.index_add(1, rows, y), s.index_add(0, rows[1], s), x.index_fill(0, -rows, 1.0)
    F.max_unpool2d(*F.max_pool2d(image, 2, return_indices=True), 2, output_size=(7, 6)),
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2, output_size=(5, 4, 5))
    F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), v.detach().abs(), reduction="none")
    last.roll(1, 0).as_strided((3, 4), (5, 1)) * 1,
        last.roll(1, 1).contiguous().as_strided((9,), (2,)) * 1
    x.double(), x.half().float(), gappy * 2, last * 2, last.contiguous(), x.clone()
""")

FORWARD_ONLY = lines("""
    [f(n, 0.3) for f in (torch.fft.fftfreq, torch.fft.rfftfreq) for n in (1, 4, 5)]
    [f(n, n > 4) for f in (torch.bartlett_window, torch.blackman_window) for n in (0, 1, 4, 5)],
        torch.hamming_window(6), torch.hamming_window(5, False, 0.6, 0.3)
    torch.arange(-1, 1, 0.3), torch.arange(2.0, 9.0, 3), torch.logspace(-1, s, 5),
        torch.logspace(0.5, 3, 4, 2, dtype=torch.int32), torch.logspace(1, 2, 1)
    torch.select_copy(x, 1, 2), torch.slice_copy(x, 1, 1), torch.view_as_real_copy(z),
        torch._foreach_max([x, v]), torch._foreach_exp([x, v]), mask._is_any_true()
    aten.hardshrink_backward(odd[1:] * 0 + 1, odd[1:], 0.5), aten.softshrink_backward(y, x, 0.5),
        aten._index_put_impl(x, [rows], s, True, True)
    aten.multi_margin_loss_backward(v[:3], x, rows[:3], 2, 0.7, v, 0),
        aten.multi_margin_loss_backward(s, v, long0, 1, 1.0)
    aten.multilabel_margin_loss_backward(s, v, torch.tensor([2, 2, -1, 0]), 1, torch.eye(4)[2])
    odd.ceil(), odd.floor(), odd.round(), odd.trunc(), odd.sign(), odd.signbit(),
        x.round(decimals=1)
    odd.isnan(), odd.isinf(), odd.isfinite(), odd.nan_to_num(), odd.relu(), odd.clamp(0, 1),
        odd.angle()
    odd.fmax(-odd.flip(0)), odd.maximum(s), odd.fmod(2), odd % -2, x // y,
        x.div(y, rounding_mode="trunc")
    odd.sort(stable=True), odd.sort(descending=True, stable=True), odd.max(0), odd.argmin(),
        odd.median()
    (x * 3).lgamma(), (x * 3).digamma(), double.lgamma(), double.digamma(), odd[:6].lgamma(),
        odd.digamma()
    x.tanh().erfinv(), double.tanh().erfinv(), odd.erfinv()
    odd // 2, odd // odd.flip(0), 2.5 // odd, odd // 0, none.median(), none.histc(3)
    (x * 4).erfc().log(), (double * 9).erfc().log(), odd.erfc(), torch.special.erfcx(double * 3),
        torch.special.log_ndtr(x * 9)
    torch.bucketize(big, big[2:].sort()[0] * 2.0**60), torch.searchsorted(j.sort()[0], 1.5)
    i / j, i / 2, i * 1.5, j + 2.5, i.sqrt(), mask.exp(), j.atan2(i), mask / 2, i.float().mean()
    j + long0, j * double0, x * double0, half + s, half * double0, half + brain, half + i,
        s + double0
    byte + char, byte + 300, byte - 1, byte * -1, char + 1, mask + flags, mask * flags, mask + 1,
        -byte
    half * 1e5 / 1e5, half * 1e-6 * 1e6, brain / 3, torch.add(half, half, alpha=0.1), brain**3,
        half.rsqrt()
    half.sum(), brain.mean(1), half.softmax(1), F.layer_norm(brain, (4,)), half @ half.t(),
        half.cumsum(1)
    i // j, i % j, i.fmod(j), i.fmod(-3), i.div(j, rounding_mode="trunc"),
        i.div(2, rounding_mode="floor")
    i**2, i**j, 2 ** j.abs(), i**0.5, i.clamp(0.5, 3), i.abs(), i.sign(), i.ceil(), i.relu(),
        big + 1
    i & j, i | 3, i ^ j, i & 6, i | j, i ^ 5, ~i, ~mask, mask ^ flags, j << 2, i >> j.abs()
    x.logical_and(i), x.logical_or(mask), mask.logical_xor(i), odd.logical_not()
    x < y, x <= v, x > y, x >= s, i == j, i != j, x < 0, x <= 0.1, i > 1.5, i >= 2, i == 3,
        mask != 0
    half == half.double().sum() * 0 + 0.1, big == float(2**60), byte < char, x.half() > 0.1,
        mask < flags
    torch.where(mask, i, 0.5), torch.where(mask, half, double0), torch.cat([i, x]),
        torch.stack([j, v])
    mask.sum(), byte.sum(), j.sum(0), j.prod(), x.prod(1), flags.cumsum(0), j.cumprod(0),
        x.cumprod(1)
    x.sum(dtype=torch.int32), i.sum(dtype=torch.float16), i.mean(dtype=torch.float32), none.prod(0)
    mask.any(), mask.any(1), x.any((0, 1)), byte.any(), mask.all(0), none.all(), x.count_nonzero(0)
    x.argmax(), x.argmin(1, True), mask.max(1), i.amax(0), i.sort(stable=True, descending=True),
        s.sort()
    x.int(), x.bool(), i.half(), z.real.long(), x.view(torch.int32) + 1,
        (half * 1).view(torch.uint8)
    z * z.conj(), z.abs(), z.angle(), z.conj().imag * 2, z.sum(0), z.var(), z + x, z.exp(), z @ z.mH
    torch.arange(5) + j[0], torch.arange(1, 0, -0.3), torch.arange(2, 9, 3, dtype=torch.float16)
    torch.linspace(0, 1, 5), torch.eye(3, 4), torch.full((2,), 7), torch.tensor([1.5, 2]) * s,
        torch.ones(())
    torch.full_like(i, 2.7), torch.zeros_like(last), x.new_ones(2, 0), torch.scalar_tensor(3),
        x.new_full((1,), 2)
    torch.empty(2, 3).fill_(2), torch.empty_strided((2, 3), (1, 2)).copy_(s),
        x.clone().resize_(2, 5)
    gappy.as_strided((2, 2), (1, 3)) * 2, x.as_strided_scatter(v[:2], (2,), (5,), 1), s.flip(0),
        s.t() * 2
    big.scatter_add(0, rows, big), big.index_put((rows,), big, accumulate=True),
        flags.index_add(0, rows, flags)
    [i.scatter_reduce(0, places, i, r, include_self=False)
        for r in ("sum", "prod", "mean", "amax", "amin")]
    x.scatter_reduce(1, places, y, "prod"), x.index_reduce(0, rows[:3], y, "amax"),
        x.put(rows, v, True)
    x.masked_scatter(flags, y), x.index_put((mask,), s, accumulate=True), s.gather(0, rows[1]),
        none[rows[:0]]
    torch.searchsorted(odd[1:], x), torch.bucketize(x, odd[1:], right=True),
        torch.searchsorted(x.sort()[0], y)
    x.histc(3), odd.histc(4, -3, 2.5), s.histc(2),
        torch._foreach_addcmul([x, v], [y, v], [y, s], [2, 3])
    torch.isin(i, j), F.one_hot(rows, 4), v.repeat_interleave(2),
        v.repeat_interleave(rows, output_size=5)
    mask.nonzero_static(size=9), F.embedding(rows, x.clone(), max_norm=1.0),
        F.embedding_bag(places, x, mode="max")
    F.scaled_dot_product_attention(q, k, -k, torch.arange(30).view(5, 6) > 7, enable_gqa=True)
    F.scaled_dot_product_attention(q, q, -q, is_causal=True), F.max_pool2d(i[None], 2),
        F.avg_pool2d(i[None], 2)
    [F.scaled_dot_product_attention(q, q, -q, torch.ones(5, 5).tril(n) > 0) for n in (0, 1, 4)]
    F.interpolate(image, (9, 4), mode="bicubic"),
        F.grid_sample(image, grid, "bicubic", align_corners=True)
    square.det(), square.slogdet(), torch.linalg.solve(square, cube),
        torch.linalg.cholesky(square @ square.mT)
    torch.linalg.svdvals(x), torch.linalg.eigvalsh(square, "U"), torch.linalg.qr(x).R.abs()
    aten.add.Scalar(x, 2), aten.sub.Scalar(x, 2, 3), aten.mul.Scalar(x, 2), aten.div.Scalar(i, 2)
    aten.div.Scalar_mode(i, 2, rounding_mode="trunc"), aten.fill.Scalar(x, 2), aten.copy(x, j),
        aten.alias(x) * 2
    aten.var.dim(x, [1], False), aten.squeeze.dim(x[:1], 0) * 2,
        torch.atan2(x, y, out=torch.empty(3, 4))
    aten._native_batch_norm_legit(image, v, v, v * 1, v * v, True, 0.1, 1e-5)[0]
    aten._native_batch_norm_legit.no_stats(image, v, v, True, 0.1, 1e-5),
        aten.native_dropout(x, 0.0, True)
    aten._native_batch_norm_legit_no_training(image, v, v, v, v * v, 0.1, 1e-5)[0]
    [y.as_strided((40,), (3,)) * 1 for y in (F.group_norm(last, 2), F.channel_shuffle(last, 2))]
    [y.as_strided((5,), (2,)) * 1 for y in (x.t().copysign(y.view(4, 3)),
        x.t().xlogy(positive.view(4, 3)), F.batch_norm(x.t(), v[:3], v[1:].abs()))]
    [torch.addmm(v[:3], x / 0 * 0, y.t(), alpha=0, beta=beta) for beta in (0, 1, 2)],
        torch.addmm(s / 0, x, y.t(), beta=0), torch.addmv(s, x / 0, v, alpha=0)
    torch.addbmm(s, cube / 0, cube.mT, alpha=0), torch.baddbmm(s, cube / 0, cube.mT, alpha=0),
        torch.addr(s, v / 0, v, alpha=0), torch.addr(s / 0, v, v, beta=0)
    [x.var(1, correction=c) for c in (2, 3.5, 4, 9)], half.std(0, correction=3),
        (x * 0).var(correction=12), torch.var_mean(x, 0, correction=3), none.var(correction=2)
    [wild.to(t) for t in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)],
        wild.double().byte(), wild.half().int(), wild.to(torch.uint64),
        torch.empty(11).byte().copy_(wild)
    [torch.linspace(-3.7, 9.9, n, dtype=torch.int32) for n in (0, 1, 7, 10)],
        [torch.linspace(-7, 32, n, dtype=torch.int64) for n in (10, 19, 34, 46)],
        torch.linspace(long0, 200, 9, dtype=torch.uint8)
    none.long() // 0, none.long() % (j * 0), i.index_add(0, rows[:3], i, alpha=3)
    torch.linalg.cholesky_ex(-square @ square.mT).info,
        torch.linalg.cholesky_ex(square @ square.mT),
        torch.linalg.cholesky_ex(square / 0 * 0, upper=True).info
    torch.linalg.inv_ex(square), torch.linalg.inv_ex(square.triu(1)).info,
        torch.linalg.solve_ex(square, cube), torch.linalg.solve_ex(square[:1] * 0, cube).info
""")

# Eager raises an error for each of these.
REFUSED = lines("""
    flags.topk(2)
    i // (j - 1)
    i % (j - 1)
    i.fmod(j - 1)
    7 % (j - 1)
    i.div(j - 1, rounding_mode="trunc")
    i.div(0, rounding_mode="floor")
    byte // (long0 + 253)
    F.binary_cross_entropy(x, y.sigmoid())
    F.binary_cross_entropy(x.sigmoid(), positive)
    positive.bernoulli()
    x.clone().bernoulli_(-positive)
    x.clone().bernoulli_(1.5)
    x.clone().uniform_(3, 1)
    torch.normal(x, -positive)
    torch.normal(x, -1.0)
    odd.multinomial(1)
    x.multinomial(2, True)
    (x * 0).multinomial(1)
    torch.randint(300, (2,), dtype=torch.int8)
    aten.native_dropout(x, 1.5, True)
    odd.histc(3)
    x.index_add(0, -rows[:3], y)
    x.index_copy(0, -rows[:3], y)
    x.index_reduce(0, -rows[:3], y, "amax")
    x.index_select(0, -rows)
    x.index_fill(0, rows + 1, 1.0)
    x.gather(0, -places)
    x.scatter(0, -places, 1.0)
    x.scatter_add(0, -places, y)
    F.embedding(-rows, x)
    F.embedding_bag(-rows, x, offsets)
    F.cross_entropy(x, -rows[:3])
    F.max_unpool1d(x, i, 2)
    torch.searchsorted(v, x, sorter=-rows)
    half.masked_fill(mask, -1e9)
    half.masked_fill(mask, s * 1e9)
    half.index_fill(0, rows, s * 1e9)
    char.masked_fill(flags, long0 * 100)
    torch.full((2,), 1e39)
    F.pad(half, (1, 1), value=1e9)
    half.clamp(max=1e9)
    torch.add(char, char, alpha=300)
    i.byte().scatter(0, places, -1.0)
    x.mm(double.t())
    x @ double[0]
    cube.bmm(cube.mT.double())
    v.dot(double[0])
    torch.addmm(double0, x, y.t())
    F.linear(x, double)
    F.linear(x, y, double[:, 0])
    F.bilinear(double[:, :3], y, cube)
    F.conv1d(line, w1.double(), groups=2)
    F.conv1d(line, w1, v.double(), groups=2)
    F.scaled_dot_product_attention(q, q.double(), q)
    F.layer_norm(x, (4,), double[0])
    F.group_norm(image, 2, double[0])
    F.batch_norm(image, double[0], double[0].abs())
    F.embedding_bag(rows, x, offsets, mode="sum", per_sample_weights=double[0])
    x.index_put((rows[:3],), double)
    x.index_put((flags,), s)
    x.index_put((flags[1:] | True,), double)
    x.lerp(double, 0.5)
    torch.linalg.solve(square, cube.double())
    F.pad(line, (7, 0), "reflect")
    F.conv_transpose1d(line, w1, output_padding=1)
    x.select_scatter(s, 0, 1)
    1 - mask
    torch.linalg.inv(square * 0)
    torch.linalg.inv_ex(square * 0, check_errors=True)
    torch.linalg.solve(square * 0, cube)
    torch.linalg.cholesky(-square @ square.mT)
    torch.linalg.cholesky(square / 0 * 0)
""")

# The shapes or the numbers in them depend on data.
DATA_DEPENDENT = lines("""
    x[mask] * 2, mask.nonzero(), x.masked_select(flags), x[:, flags].sum(1),
        v.repeat_interleave(rows)
    x[flags[:3]].t().contiguous(), x[flags[:3]].t().reshape(-1) * 2
    x * long0.item(), x + s.item() * 2, x.index_put((mask,), y[mask]), i.unique(return_counts=True)
    byte + long0.item() * 100, byte < long0.item() * 100
    x.narrow(1, long0, 1) + 1, x.select(1, (long0 - 5).item()) * 2
    v.masked_select(mask | flags[0])
    [part * 2 for part in x.tensor_split(j[:3].long(), 1)], v.tensor_split(rows)
""")

# Each has the mean and the variance after it.
RANDOM = {
    "torch.rand(n)": (1 / 2, 1 / 12),
    "torch.randn(n) + torch.randn(n)": (0, 2),
    "torch.zeros(n).uniform_(1, 3)": (2, 1 / 3),
    "torch.zeros(n).normal_(1, 2)": (1, 4),
    "torch.normal(torch.ones(n), 0.5)": (1, 1 / 4),
    "torch.zeros(n).exponential_(2)": (1 / 2, 1 / 4),
    "torch.randint(2, 5, (n,))": (3, 2 / 3),
    "torch.randperm(n)[: n // 2] / n": (1 / 2, 1 / 12),
    "torch.full((n,), 0.2).bernoulli()": (0.2, 0.16),
    "F.dropout(torch.ones(n), 0.2)": (1, 1 / 4),
    "F.dropout1d(torch.ones(n, 1), 0.5)": (1, 1),
    "torch.tensor([1.0, 0, 3]).multinomial(n, True)": (3 / 2, 3 / 4),
    "torch.tensor([1.0, 0, 3]).expand(n, 3).multinomial(2)[:, 1]": (1 / 2, 3 / 4),
}
