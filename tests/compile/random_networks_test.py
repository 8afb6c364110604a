"""Random networks, run as the CPU's fused and channels-last layers, against their plain nodes."""

import itertools

import numpy as np
import pytest

import keyrail as kr

CHANNELS = [3, 16, 17, 24, 32, 40, 64, 72, 130]


def tensor(array):
    return kr.asarray(np.ascontiguousarray(array, np.float32)).copy()


class Network:
    """A function of one batch of images, drawn layer by layer. Its weights are captured."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.shape = (self.pick([1, 1, 2, 3]), self.pick(CHANNELS), *self.rng.integers(1, 24, 2))
        self.weights, self.steps = [], []
        made = [kr.zeros(tuple(map(int, self.shape)), dtype=kr.float32)]
        kinds = [self.convolution] * 4 + [self.depthwise, self.pool, self.gate, self.mixer]
        for _ in range(self.rng.integers(1, 5)):
            for draw in [self.pick(kinds)] + [self.pointwise] * self.rng.integers(4):
                self.steps.append(draw(made))
                made.append(self.steps[-1](made))
        self.results = sorted(
            {len(made) - 1, self.pick([len(made) - 1, len(made) // 2 + 1]) % len(made)}
        )

    def __call__(self, x):
        made = [x]
        for step in self.steps:
            made.append(step(made))
        return [made[i] for i in self.results]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape, scale=1.0, low=None):
        values = self.rng.standard_normal(shape) * scale
        self.weights.append(laid_out(self.rng, values if low is None else low + abs(values)))
        return self.weights[-1]

    def windows(self, x, taps):
        """Settings, with enough padding for one window to fit."""
        stride, dilation = self.pick([1, 1, 1, 2, (2, 1), 3]), self.pick([1, 1, 1, 1, 2])
        reach = [(t - 1) * dilation + 1 for t in taps]
        least = [max(0, -(-(r - size) // 2)) for r, size in zip(reach, x.shape[2:], strict=True)]
        padding = tuple(
            max(n, self.pick([0, r // 2, r // 2])) for n, r in zip(least, reach, strict=True)
        )
        return {"stride": stride, "padding": padding, "dilation": dilation}

    def convolve(self, x, outputs, groups, taps):
        inputs = x.shape[1] // groups
        w = self.weight(outputs, inputs, *taps, scale=(inputs * taps[0] * taps[1]) ** -0.5)
        bias = self.pick([None, self.weight(outputs)])
        settings = self.windows(x, taps)
        widths = self.pick([None, None, ((0, 0), (0, 0), (0, 1), (2, 1))])
        return lambda made: kr.nn.conv2d(
            kr.pad(made[-1], widths) if widths else made[-1], w, bias, groups=groups, **settings
        )

    def convolution(self, made):
        groups = self.pick([1, 1, 1, 2]) if made[-1].shape[1] % 2 == 0 else 1
        taps = self.pick([(1, 1), (3, 3), (3, 3), (2, 3), (5, 1)])
        return self.convolve(made[-1], groups * self.pick(CHANNELS), groups, taps)

    def depthwise(self, made):
        channels = made[-1].shape[1]
        taps = self.pick([(3, 3), (5, 5), (7, 7), (1, 3), (2, 2)])
        return self.convolve(made[-1], channels, channels, taps)

    def pool(self, made):
        size = min(self.pick([2, 3]), *made[-1].shape[2:])
        pool = self.pick([kr.nn.max_pool2d, kr.nn.avg_pool2d])
        settings = {
            "stride": self.pick([1, 2]),
            "padding": self.pick([0, size // 2]),
            "ceil_mode": self.pick([False, True]),
        }
        return lambda made: pool(made[-1], size, **settings)

    def gate(self, made):
        channels = made[-1].shape[1]
        w = self.weight(channels, channels, 1, 1, scale=channels**-0.5)

        def step(made):
            means = kr.mean(made[-1], axis=(2, 3), keepdims=True)
            return made[-1] * kr.nn.sigmoid(kr.nn.conv2d(means, w))

        return step

    def mixer(self, made):
        """A norm and two products along the channels."""
        channels, hidden = made[-1].shape[1], self.pick([16, 100, 200, 1100])
        scale, shift = self.weight(channels), self.weight(channels)
        up, bias = self.weight(hidden, channels, scale=channels**-0.5), self.weight(hidden)
        down = self.weight(hidden, channels, scale=hidden**-0.5)

        def step(made):
            x = kr.nn.layer_norm(kr.permute_dims(made[-1], (0, 2, 3, 1)), scale, shift, eps=0.1)
            y = kr.nn.linear(kr.reshape(x, (-1, channels)), up, bias)
            y = kr.nn.gelu(kr.reshape(y, (*x.shape[:3], hidden))) @ down
            return made[-1] + kr.permute_dims(y * scale, (0, 3, 1, 2))

        return step

    def pointwise(self, made):
        count, channels, height, width = made[-1].shape
        earlier = self.pick([i for i, x in enumerate(made) if x.shape == made[-1].shape])
        norm = [self.weight(channels, low=low) for low in (None, 0.5, None, None)]
        other = self.weight(
            *self.pick([(channels, 1, 1), (height, width), (count, 1, 1, 1), (height, 1), ()])
        )
        return self.pick(
            [
                lambda made: kr.nn.batch_norm(made[-1], *norm),
                lambda made: kr.nn.batch_norm(made[-1], *norm[:2]),
                lambda made: kr.nn.relu(made[-1]),
                lambda made: normalize_channels(made[-1], *norm[2:]),
                lambda made: kr.clip(made[-1], -0.5, 1),
                lambda made: kr.minimum(0.7, made[-1]),
                lambda made: kr.nn.silu(made[-1]),
                lambda made: made[-1] * kr.clip(made[-1] + 3, 0, 6) / 6,
                lambda made: made[-1] + made[earlier],
                lambda made: made[earlier] - made[-1],
                lambda made: made[-1] - other,
                lambda made: other + made[-1],
                lambda made: other * made[-1],
                lambda made: kr.maximum(made[-1], other),
                lambda made: kr.swapaxes(made[-1], 2, 3) * 0.5,
                lambda made: made[-1][:, :, ::2] + 1,
            ]
        )


def normalize_channels(x, weight, bias):
    normalized = kr.nn.layer_norm(kr.permute_dims(x, (0, 2, 3, 1)), weight, bias, eps=0.1)
    return kr.permute_dims(normalized, (0, 3, 1, 2))


def laid_out(rng, values):
    """With its axes in any order, and perhaps with gaps or running backwards."""
    if values.ndim == 0:
        return kr.asarray(float(values), dtype=kr.float32)
    form = rng.integers(6)
    if form == 0:
        order = rng.permutation(values.ndim)
        return kr.permute_dims(tensor(values.transpose(order)), np.argsort(order).tolist())
    if form == 1:
        return tensor(np.repeat(values[..., ::-1], 2, -1))[..., ::-2]
    return tensor(values)


def assert_alike(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.strides) == (theirs.shape, theirs.strides)
        ours, theirs = np.array(ours), np.array(theirs)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * largest)


def traced(seed):
    network = Network(seed)
    x = laid_out(network.rng, network.rng.standard_normal(network.shape))
    return network, kr.make_graph(network)(x), x


@pytest.fixture(params=kr.ops.cpu.targets())
def target(request):
    kr.ops.cpu.set_target(request.param)
    yield kr.ops.cpu.targets().index(request.param)
    kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])


@pytest.mark.parametrize("batch", range(4))
def test_layers_give_what_their_nodes_do(target, batch):
    for seed in range(1000 * target + 20 * batch, 1000 * target + 20 * batch + 20):
        network, graph, x = traced(seed)
        optimized = graph.optimize(freeze=seed % 2 == 0)
        first = optimized(x)
        assert_alike(first, network(x))
        # Later runs read packed copies, and the threads share out the work in other ways.
        before = kr.get_num_threads()
        for threads in 1, 3:
            kr.set_num_threads(threads)
            again = optimized(x)
            kr.set_num_threads(before)
            for ours, theirs in zip(again, first, strict=True):
                np.testing.assert_array_equal(np.array(ours), np.array(theirs), f"seed {seed}")


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("in_weight", [False, True])
def test_what_is_not_finite_reaches_the_same_results(special, in_weight):
    for seed in range(5000, 5040):
        network, graph, x = traced(seed)
        optimized = graph.optimize()
        for _ in range(2):
            optimized(x)
        spoiled = network.pick(network.weights) if in_weight and network.weights else x
        spoiled[tuple(int(network.rng.integers(size)) for size in spoiled.shape)] = special
        assert_alike(optimized(x), network(x))


def test_the_networks_reach_every_kind_of_layer():
    names, nodes = set(), set()
    for seed in range(200):
        _, graph, x = traced(seed)
        for part in graph.optimize().parts(x):
            names.add(part.name)
            if part.name.endswith(("convolution", "product")):
                nodes.update(node.op.name for node in part.nodes)
    kinds = ["convolution", "Winograd convolution", "depthwise convolution", "channels-last map"]
    assert names >= {"product", "pooling", *kinds}
    assert nodes >= {"pad", "batch_norm", "layer_norm", "relu", "gelu", "add", "transpose"}


def block(x, w, residual):
    y = kr.nn.relu(kr.nn.conv2d(x, w, padding=1))
    return kr.nn.conv2d(y, w, padding=1) + residual


def normal(*shape):
    return tensor(np.random.default_rng(sum(shape)).standard_normal(shape) / 4)


@pytest.mark.parametrize("groups", [1, 32])
def test_a_norm_along_the_channels_joins_the_convolution(groups):
    def f(x, w, scale):
        return normalize_channels(kr.nn.conv2d(x, w, stride=2, groups=groups), scale, None)

    args = normal(2, 32, 40, 41), normal(32, 32 // groups, 2, 2), normal(32)
    graph = kr.make_graph(f)(*args).optimize()
    assert [part.nodes[-1].op.name for part in graph.parts(*args)] == ["layer_norm"]
    assert_alike([graph(*args)], [f(*args)])


def test_only_an_optimized_graph_has_layers():
    x, w = normal(1, 32, 16, 16), normal(32, 32, 3, 3)
    graph = kr.make_graph(block)(x, w, x.copy())
    for exact in graph, graph.optimize(recognize=False):
        assert kr.all(exact(x, w, x) == block(x, w, x))
    assert [part.name for part in graph.optimize().parts(x, w, x)] == ["Winograd convolution"] * 2


@pytest.mark.parametrize("shape", [(0, 32, 9, 9), (1, 32, 1, 1), (5, 32, 8, 8), (1, 32, 3, 150)])
def test_a_symbolic_graph_takes_any_batch_and_an_operand_twice(shape):
    example, w = normal(2, 32, 12, 13), normal(32, 32, 3, 3)
    graph = kr.make_graph(lambda x, y: block(x, w, y), "symbolic")(example, example.copy())
    x = normal(*shape)
    try:
        found = graph.optimize()(x, x)
    except kr.GuardError:  # Sizes of 0 and 1 get a graph of their own.
        found = kr.make_graph(lambda x, y: block(x, w, y))(x, x.copy()).optimize()(x, x)
    assert_alike([found], [block(x, w, x)])


def test_a_write_between_a_product_and_its_residual_comes_in_order():
    def f(x, w):
        y = x @ w
        x += 1
        return kr.nn.relu(y + x)

    x, w = normal(64, 64), normal(64, 64).T.copy()
    graph = kr.make_graph(f)(x.copy(), w).optimize()
    assert_alike([graph(x.copy(), w)], [f(x.copy(), w)])


@pytest.mark.parametrize("rows", [5, 25, 300, 1100])
@pytest.mark.parametrize(("inputs", "outputs"), [(1100, 130), (2048, 256), (70, 1500)])
def test_large_products_in_every_layout(rows, inputs, outputs):
    x, w = normal(rows, inputs), normal(outputs, inputs)
    for weight in w, w.T.copy().T:
        graph = kr.make_graph(kr.nn.linear)(x, weight).optimize()
        assert [part.name for part in graph.parts(x, weight)] == ["product"]
        assert_alike([graph(x, weight)], [kr.nn.linear(x, weight)])


@pytest.mark.parametrize("rows", [8, 300])
@pytest.mark.parametrize(
    ("stored", "shape"), [((1, 70), (1500, 70)), ((1, 1), (100, 1500)), ((130, 1), (130, 1100))]
)
def test_a_broadcast_weight(rows, stored, shape):
    x, w = normal(rows, shape[1]), kr.broadcast_to(normal(*stored), shape)
    graph = kr.make_graph(kr.nn.linear)(x, w).optimize()
    assert [part.name for part in graph.parts(x, w)] == ["product"]
    assert_alike([graph(x, w)], [kr.nn.linear(x, w)])


def test_a_batch_of_single_pixels():
    def f(x, w, residual, per_image):
        return kr.nn.sigmoid(kr.nn.conv2d(x, w) + residual) * per_image

    args = normal(70, 48, 1, 1), normal(40, 48, 1, 1), normal(70, 40, 1, 1), normal(70, 1, 1, 1)
    graph = kr.make_graph(f)(*args).optimize()
    assert [part.name for part in graph.parts(*args)] == ["convolution"]
    assert_alike([graph(*args)], [f(*args)])


@pytest.mark.parametrize("spoiled", range(4))
def test_a_layer_that_declines_finds_the_images_of_a_shared_block(spoiled):
    channels = [16, 96, 24, 40, 24]
    filters = [normal(o, i, 1, 1) for i, o in itertools.pairwise(channels)]
    scales = [normal(o, 1, 1) for o in channels[1:]]

    def f(x):
        made = [x]
        for w, scale in zip(filters, scales, strict=True):
            made.append(kr.tanh(kr.nn.conv2d(made[-1], w) * scale))
        return made[-1] + made[2]

    x = normal(1, 16, 56, 56)
    graph = kr.make_graph(f)(x).optimize()
    assert [part.name for part in graph.parts(x)] == ["convolution"] * 4
    assert_alike([graph(x)], [f(x)])
    scales[spoiled][3] = np.inf
    assert_alike([graph(x)], [f(x)])
