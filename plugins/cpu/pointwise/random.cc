// Kernels that draw random numbers. An element depends only on the state and its row-major
// position.
#include <span>
#include <vector>

#include "keyrail/sdk/element.h"
#include "libs/random/distributions.h"
#include "libs/random/parameters.h"
#include "plugins/cpu/index/blocks.h"
#include "plugins/cpu/nn/layers.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

constexpr int kCost = 16;

random::PhiloxState StateOf(const KrValue& state) {
  const Matrix words = RepeatedRow(state.as.tensor, 1);
  return {*words.At<uint64_t>(0, 0), *words.At<uint64_t>(0, 1)};
}

SizeVector RowMajorSteps(const KrTensor* x) {
  SizeVector steps = SizeVector::Filled(RankOf(x), 1);
  for (int i = RankOf(x) - 1; i > 0; --i) steps[i - 1] = steps[i] * ShapeOf(x)[i];
  return steps;
}

// Writes the `count` elements of a draw that start at `first`.
template <typename T, typename Distribution>
void Generate(Distribution distribution, random::PhiloxState state, int64_t first, int64_t count,
              T* out) {
  constexpr int64_t kWhole = random::kDrawsPerBlock<T>;
  constexpr int64_t kBlocks = 4 * kPhiloxBatch;
  random::PhiloxBlock blocks[kBlocks];
  T values[kBlocks * kWhole];
  for (int64_t done = -(first % kWhole); done < count; done += kBlocks * kWhole) {
    const int64_t position = (first + done) / kWhole;
    const int64_t needed = std::min(kBlocks, CeilDiv(count - done, kWhole));
    ActiveLoops().philox(blocks, state.seed, state.draw, position,
                         CeilDiv(needed, kPhiloxBatch) * kPhiloxBatch);
    for (int64_t i = 0; i < needed; ++i) {
      distribution.Convert(blocks[i], state, position + i, values + i * kWhole);
    }
    const int64_t skipped = std::max<int64_t>(-done, 0);
    std::copy(values + skipped, values + std::min(count - done, needed * kWhole),
              out + (done + skipped));
  }
}

// `dtype` is that of T.
template <typename T, typename Distribution>
void Draw(const KrTensor* out, KrDType dtype, const KrValue& given, Distribution distribution) {
  const random::PhiloxState state = StateOf(given);
  ForEachBlock(out, nullptr, RowMajorSteps(out), dtype, kCost, [&](const Block& block) {
    for (int64_t row = 0; row < block.out.rows; ++row) {
      Generate(distribution, state, block.index + row * block.row_step, block.out.cols,
               block.out.At<T>(row));
    }
  });
}

void Uniform(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = DTypeOf(out);
  VisitLayerDType(LayerDType(out), [&]<typename T>() {
    const int half_digits = dtype == KR_DTYPE_FLOAT16 ? 11 : 8;
    Draw<T>(out, LayerDType(out), args[0],
            random::Uniform<T>{static_cast<T>(args[2].as.f),
                               static_cast<T>(args[3].as.f - args[2].as.f),
                               IsHalf(dtype) ? half_digits : random::kFloatDigits<T>});
  });
}

void Normal(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  VisitLayerDType(LayerDType(out), [&]<typename T>() {
    Draw<T>(out, LayerDType(out), args[0],
            random::Normal<T>{static_cast<T>(args[2].as.f), static_cast<T>(args[3].as.f)});
  });
}

void Integers(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const uint64_t low = args[2].as.u;
  Draw<uint64_t>(out, DTypeOf(out) == KR_DTYPE_UINT64 ? KR_DTYPE_UINT64 : KR_DTYPE_INT64, args[0],
                 random::Integers{low, args[3].as.u - low + (args[5].as.i != 0 ? 1 : 0)});
}

void Dropout(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrDType dtype = LayerDType(out);
  const random::PhiloxState state = StateOf(args[1]);
  const double p = args[2].as.f;
  VisitLayerDType(dtype, [&]<typename T>() {
    const auto scale = static_cast<T>(p < 1 ? 1 / (1 - p) : 0);
    const T zero = 0;
    const auto least = static_cast<float>(p);
    const Loops& loops = ActiveLoops();
    ForEachBlock(out, args[0].as.tensor, RowMajorSteps(out), dtype, kCost, [&](const Block& block) {
      const int64_t count = block.out.cols;
      float chances[kBlockElements];
      bool dropped[kBlockElements];
      for (int64_t row = 0; row < block.out.rows; ++row) {
        Generate(random::Uniform<float>{0, 1, random::kFloatDigits<float>}, state,
                 block.index + row * block.row_step, count, chances);
        T* y = block.out.At<T>(row);
        Apply(loops.map(Map::kLess, KR_DTYPE_FLOAT32), dropped, {chances, &least}, 0b10, count);
        Apply(loops.map(Map::kMultiply, dtype), y, {block.in.At(row), &scale}, 0b10, count);
        Apply(loops.map(Map::kWhere, dtype), y, {dropped, &zero, y}, 0b10, count);
      }
    });
  });
}

// In row-major order. Fails unless each is in the range.
Tensor DrawParameters(const KrValue& given, const random::ParameterRange& range) {
  Tensor dense = RowMajor(given.as.tensor, KR_DTYPE_FLOAT64);
  for (const double value : std::span(DataOf<double>(dense.get()), dense->numel)) {
    if (std::isnan(value) || value < 0 || value > range.most) {
      Fail(KR_ERROR_VALUE, range.Complaint(value));
    }
  }
  return dense;
}

// `draw(blocks, i)` gives element `i`, as a double or an int64_t.
template <typename Function>
void DrawEach(const KrValue& given, const KrTensor* out, const Function& draw) {
  const random::PhiloxState state = StateOf(given);
  using T = decltype(draw(random::ElementBlocks(), 0));
  const KrDType dtype = std::is_same_v<T, double> ? KR_DTYPE_FLOAT64 : KR_DTYPE_INT64;
  const Matrix all = Matrix::Dense(DataOf<void>(out), DTypeOf(out), 1, out->numel);
  ParallelFor(out->numel, 16 * kCost, [&](int64_t begin, int64_t end) {
    std::vector<T> drawn(end - begin);
    for (int64_t i = begin; i < end; ++i) {
      drawn[i - begin] = draw({state, static_cast<uint64_t>(i)}, i);
    }
    CopyMatrix(all.Cols(begin, end - begin), Matrix::Dense(drawn.data(), dtype, 1, end - begin));
  });
}

void DrawGamma(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor concentrations = DrawParameters(args[1], random::kConcentrations);
  DrawEach(args[0], results[0].as.tensor, [&](random::ElementBlocks blocks, int64_t i) {
    return random::GammaVariate(blocks, DataOf<double>(concentrations.get())[i]);
  });
}

void DrawPoisson(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor rates = DrawParameters(args[1], random::kRates);
  DrawEach(args[0], results[0].as.tensor, [&](random::ElementBlocks blocks, int64_t i) {
    return static_cast<int64_t>(random::PoissonVariate(blocks, DataOf<double>(rates.get())[i]));
  });
}

void DrawBinomial(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor trials = DrawParameters(args[1], random::kTrials);
  const Tensor chances = DrawParameters(args[2], random::kProbabilities);
  DrawEach(args[0], results[0].as.tensor, [&](random::ElementBlocks blocks, int64_t i) {
    const double count = DataOf<double>(trials.get())[i];
    const double p = DataOf<double>(chances.get())[i];
    return static_cast<int64_t>(random::BinomialVariate(blocks, count, p));
  });
}

}  // namespace

void RegisterRandom(const Registrar& registrar) {
  constexpr uint32_t kFlags = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  registrar.DeviceKernel("random_uniform", kDevice, 5, kKernel<Uniform>, kFlags);
  registrar.DeviceKernel("random_normal", kDevice, 5, kKernel<Normal>, kFlags);
  registrar.DeviceKernel("random_integers", kDevice, 6, kKernel<Integers>, kFlags);
  registrar.DeviceKernel("random_gamma", kDevice, 2, kKernel<DrawGamma>);
  registrar.DeviceKernel("random_poisson", kDevice, 2, kKernel<DrawPoisson>);
  registrar.DeviceKernel("random_binomial", kDevice, 3, kKernel<DrawBinomial>);
  registrar.DeviceKernel("dropout", kDevice, 3, kKernel<Dropout>, kFlags | KR_KERNEL_IN_PLACE);
}

}  // namespace keyrail::cpu
