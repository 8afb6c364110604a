// Random numbers. An element depends only on the generator's state and its place, so the processing
// elements share nothing, and the bits are the CPU's.
#include "libs/random/distributions.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

constexpr int64_t kOperationsPerDraw = 32;

template <typename T, typename Distribution>
struct Draw {
  Buffer state;
  Buffer out;
  KrDType dtype;  // T's.
  Distribution distribution;

  void Run(Chip& chip) const {
    constexpr int64_t kPerBlock = random::kDrawsPerBlock<T>;
    const auto* words = state.Read(chip).template At<uint64_t>(0);
    const random::PhiloxState key = {words[0], words[1]};
    const Matrix target = out.Write(chip);
    auto* blocks = chip.Local<random::PhiloxBlock>(kTile / kPerBlock);
    T* tile = chip.Local<T>(kTile);
    // Each piece starts at a multiple of 64, and so with a block.
    chip.Spread(out.count, kTile, kOperationsPerDraw, [&](int64_t first, int64_t count) {
      const int64_t position = first / kPerBlock;
      const int64_t needed = CeilDiv(count, kPerBlock);
      ActiveLoops().philox(blocks, key.seed, key.draw, position,
                           RoundUp(needed, loops::kPhiloxBatch));
      for (int64_t i = 0; i < needed; ++i) {
        distribution.Convert(blocks[i], key, position + i, tile + i * kPerBlock);
      }
      CopyMatrix(target.Cols(first, count), Matrix::Dense(tile, dtype, 1, count));
    });
  }
};

template <typename T, typename Distribution>
void QueueDraw(const KrCall& call, const KrValue& state, const KrValue& result, KrDType dtype,
               Distribution distribution) {
  Launch(call, Draw<T, Distribution>{Buffer::Of(state), Buffer::Of(result), dtype, distribution});
}

void LaunchUniform(KrCall& call, const KrValue* args, KrValue* results) {
  const KrDType dtype = DTypeOf(results[0].as.tensor);
  const int half_digits = dtype == KR_DTYPE_FLOAT16 ? 11 : 8;
  const double low = args[2].as.f;
  QueueDraw<float>(
      call, args[0], results[0], KR_DTYPE_FLOAT32,
      random::Uniform<float>{static_cast<float>(low), static_cast<float>(args[3].as.f - low),
                             IsHalf(dtype) ? half_digits : random::kFloatDigits<float>});
}

void LaunchNormal(KrCall& call, const KrValue* args, KrValue* results) {
  QueueDraw<float>(
      call, args[0], results[0], KR_DTYPE_FLOAT32,
      random::Normal<float>{static_cast<float>(args[2].as.f), static_cast<float>(args[3].as.f)});
}

void LaunchIntegers(KrCall& call, const KrValue* args, KrValue* results) {
  const bool is_unsigned = DTypeOf(results[0].as.tensor) == KR_DTYPE_UINT64;
  const uint64_t count = args[3].as.u - args[2].as.u + (args[5].as.i != 0 ? 1 : 0);
  QueueDraw<uint64_t>(call, args[0], results[0], is_unsigned ? KR_DTYPE_UINT64 : KR_DTYPE_INT64,
                      random::Integers{args[2].as.u, count});
}

}  // namespace

void RegisterDraws(const Registrar& registrar) {
  registrar.DeviceKernel("random_uniform", kDevice, 5, kKernel<LaunchUniform>,
                         KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("random_normal", kDevice, 5, kKernel<LaunchNormal>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("random_integers", kDevice, 6, kKernel<LaunchIntegers>,
                         KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::mtia
