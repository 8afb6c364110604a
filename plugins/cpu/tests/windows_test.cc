// Convolution and pooling, whose tiles and padding take the most pointer arithmetic.
#include <cmath>

#include "keyrail/sdk/format.h"
#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Windows);

struct Geometry {
  int64_t taps;
  int64_t stride;
  int64_t padding;
  int64_t dilation;

  int64_t Extent() const { return (taps - 1) * dilation + 1; }

  // Calls `visit(tap, element)` for what the window of result element `i` sees of one plane.
  void Visit(const Array& x, int64_t plane, const Shape& result, int64_t i,
             const std::function<void(int64_t, Number)>& visit) const {
    for (int64_t tap = 0; tap < taps * taps; ++tap) {
      const int64_t row = i / result[3] % result[2] * stride + tap / taps * dilation - padding;
      const int64_t col = i % result[3] * stride + tap % taps * dilation - padding;
      if (row < 0 || row >= x.shape[2] || col < 0 || col >= x.shape[3]) continue;
      visit(tap, x.values[(plane * x.shape[2] + row) * x.shape[3] + col]);
    }
  }

  Shape Result(const Shape& input, int64_t channels) const {
    const auto count = [&](int64_t size) { return (size + 2 * padding - Extent()) / stride + 1; };
    return {input[0], channels, count(input[2]), count(input[3])};
  }
};

Array Convolved(const Geometry& g, const Array& image, const Array& filters, const Array& bias) {
  const int64_t inputs = filters.shape[1];
  const int64_t outputs = filters.shape[0] / (image.shape[1] / inputs);  // Of a group.
  const Shape shape = g.Result(image.shape, filters.shape[0]);
  return Tabulate(shape, [&](int64_t i) {
    const int64_t plane = i / (shape[2] * shape[3]);
    const int64_t filter = plane % shape[1];
    long double sum = bias.values[filter].real();
    for (int64_t c = 0; c < inputs; ++c) {
      const Number* taps = &filters.values[(filter * inputs + c) * g.taps * g.taps];
      g.Visit(image, plane / outputs * inputs + c, shape, i,
              [&](int64_t tap, Number element) { sum += element.real() * taps[tap].real(); });
    }
    return sum;
  });
}

Tensor Convolve(const Geometry& g, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return Op("conv2d")(x, weight, bias, Borrow({kr_int(g.stride)}), Borrow({kr_int(g.padding)}),
                      Borrow({kr_int(g.dilation)}), x->dl.shape[1] / weight->dl.shape[1]);
}

TEST_P(Windows, ConvolutionTakesAnyGeometryAndLayout) {
  for (int trial = 0; trial < 90; ++trial) {
    const Geometry g = {Pick(1, 3), Pick(1, 3), Pick(0, 4), Pick(1, 2)};
    const KrDType dtype = AnyFloat();
    const bool depthwise = trial % 3 == 0;
    const int64_t groups = Pick(1, depthwise ? 9 : 2);
    const int64_t inputs = depthwise ? 1 : Pick(1, 4);
    const int64_t outputs = Pick(1, depthwise ? 2 : 8);
    const Shape size = {Pick(1, 2), groups * inputs,
                        g.Extent() + Pick(0, trial % 15 == 0 ? 250 : 9), g.Extent() + Pick(0, 70)};
    const Tensor x = Random(dtype, size);
    const Tensor weight = Random(dtype, {groups * outputs, inputs, g.taps, g.taps});
    const Tensor bias = Random(dtype, {groups * outputs});
    const Tensor y = OnAnyThreads([&] { return Convolve(g, x, weight, bias); });
    ASSERT_TRUE(Matches(y, Convolved(g, Read(x), Read(weight), Read(bias)), 1))
        << "trial " << trial;
  }
}

// Those with unit strides take Winograd's way: in one patch or several, with filters in blocks.
TEST_P(Windows, ConvolutionTakesManyChannels) {
  struct Case {
    Geometry g;
    Shape size;
    int64_t outputs;
    KrDType dtype;
  };
  for (const auto& [g, size, outputs, dtype] : {
           Case{{3, 1, 1, 1}, {1, 19, 13, 14}, 41, KR_DTYPE_FLOAT32},
           Case{{3, 1, 0, 1}, {3, 17, 9, 11}, 38, KR_DTYPE_FLOAT32},
           Case{{3, 1, 4, 1}, {1, 16, 1, 261}, 16, KR_DTYPE_FLOAT32},
           Case{{3, 1, 1, 1}, {1, 16, 35, 21}, 17, KR_DTYPE_FLOAT16},
           Case{{3, 2, 1, 1}, {1, 35, 14, 14}, 110, KR_DTYPE_FLOAT32},
           Case{{1, 1, 0, 1}, {2, 300, 5, 6}, 104, KR_DTYPE_FLOAT64},
       }) {
    const Tensor x = Random(dtype, size);
    const Tensor weight = Random(dtype, {outputs, size[1], g.taps, g.taps});
    const Tensor bias = Random(dtype, {outputs});
    const Tensor y = OnAnyThreads([&] { return Convolve(g, x, weight, bias); });
    EXPECT_TRUE(Matches(y, Convolved(g, Read(x), Read(weight), Read(bias)), 1))
        << FormatValue(Borrow(x));
  }
}

TEST_P(Windows, ConvolutionKeepsAnInfinityOne) {
  const Geometry g = {3, 1, 1, 1};
  const Array image = Tabulate({1, 16, 12, 12}, [](int64_t i) { return i == 65 ? INFINITY : 1; });
  const Array filters = Tabulate({16, 16, 3, 3}, [](int64_t) { return 1; });
  const Array bias = Tabulate({16}, [](int64_t) { return 0; });
  const auto dense = [](const Array& array) { return Dense(KR_DTYPE_FLOAT32, array); };
  EXPECT_TRUE(Matches(Convolve(g, dense(image), dense(filters), dense(bias)),
                      Convolved(g, image, filters, bias)));
}

TEST_P(Windows, PoolingTakesAnyGeometryAndLayout) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t taps = Pick(1, 5);
    const Geometry g = {taps, Pick(1, 3), Pick(0, taps / 2), 1};
    const Shape size = {Pick(1, 2), Pick(1, 5), taps + Pick(0, 40), taps + Pick(0, 70)};
    const Tensor x = Random(AnyFloat(), size);
    const Array image = Read(x);
    const Shape shape = g.Result(size, size[1]);
    for (const bool largest : {false, true}) {
      const Array expected = Tabulate(shape, [&](int64_t i) {
        long double total = largest ? -HUGE_VALL : 0;
        g.Visit(image, i / (shape[2] * shape[3]), shape, i, [&](int64_t, Number element) {
          total = largest ? std::max(total, element.real()) : total + element.real();
        });
        return largest ? total : total / static_cast<long double>(taps * taps);
      });
      const Tensor y = OnAnyThreads([&] {
        return Op(largest ? "max_pool2d" : "avg_pool2d")(
            x, Borrow({kr_int(taps)}), Borrow({kr_int(g.stride)}), Borrow({kr_int(g.padding)}));
      });
      ASSERT_TRUE(Matches(y, expected, 1)) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace keyrail::cpu
