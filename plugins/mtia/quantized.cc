// Quantized weights. The SIMD engines unpack them in local memory, so only the packed bytes travel.
#include "libs/failed_check/failed_check.h"
#include "libs/loops/quantize.h"
#include "libs/per_thread/per_thread.h"
#include "libs/quantized/search.h"
#include "libs/threads/thread_pool.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

// The longest group whose floats fit in local memory.
constexpr int64_t kLongestGroup = kLocalBytes / sizeof(float);

struct Quantize {
  Buffer x;
  Buffer codes;
  Buffer scales;
  int bits;

  void Run(Chip& chip) const {
    const int64_t size = x.count / scales.count;
    const Matrix groups = Matrix::Dense(x.Read(chip).data, x.dtype, scales.count, size);
    std::byte* packed = codes.Write(chip).data;
    auto* chosen = scales.Write(chip).At<Float16>(0);
    const int64_t height = CeilDiv(kTile, size);
    auto* room = chip.Local<float>(height * size);
    const int64_t operations = size * quantized::kOperationsPerElement;
    chip.Spread(groups.rows, height, operations, [&](int64_t first, int64_t count) {
      const int64_t refused =
          loops::QuantizeGroups(Staged(groups.Rows(first, count), KR_DTYPE_FLOAT32, room), x.dtype,
                                bits, packed + first * (size * bits / 8), chosen + first);
      if (refused < 0) return;
      Fail(KR_ERROR_VALUE,
           failed_check::Describe(quantized::kRefusal, x.dtype, groups.At(first, refused)));
    });
  }
};

void LaunchQuantize(KrCall& call, const KrValue* args, KrValue* results) {
  if (args[2].as.i > kLongestGroup) Fail(KR_ERROR_DECLINED, "a group must fit in local memory");
  Launch(call, Quantize{Buffer::Of(args[0]), Buffer::Of(results[0]), Buffer::Of(results[1]),
                        static_cast<int>(args[1].as.i)});
}

struct PackedWeight {
  Buffer codes;
  Buffer scales;
  Buffer offsets;
  int bits;

  // From the arguments (codes, scales, bits, offsets).
  static PackedWeight Of(const KrValue* args) {
    return {Buffer::Of(args[0]), Buffer::Of(args[1]), Buffer::Of(args[3]),
            static_cast<int>(args[2].as.i)};
  }

  loops::QuantizedWeight Read(Chip& chip) const {
    const int64_t group_size = codes.count * (8 / bits) / std::max<int64_t>(scales.count, 1);
    return {codes.Read(chip).data, scales.Read(chip), offsets.Read(chip), bits, group_size};
  }

  // For each weight: to take its code, to scale it, and to add an offset.
  int64_t operations() const { return offsets.present() ? 3 : 2; }
};

struct Dequantize {
  PackedWeight weight;
  Buffer out;

  void Run(Chip& chip) const {
    const loops::QuantizedWeight source = weight.Read(chip);
    const Matrix target = out.Write(chip);
    auto* room = chip.Local<float>(kTile);
    chip.Spread(out.count, kTile, weight.operations(), [&](int64_t first, int64_t count) {
      const Matrix tile = StandIn(target.Cols(first, count), KR_DTYPE_FLOAT32, room);
      loops::DequantizeRun(tile.At<float>(0), source, first, count);
      WriteBack(target.Cols(first, count), tile);
    });
  }
};

void LaunchDequantize(KrCall& call, const KrValue* args, KrValue* results) {
  Launch(call, Dequantize{PackedWeight::Of(args), Buffer::Of(results[0])});
}

// A processing element unpacks a tile of the weight to float32, and multiplies by it in that dtype.
struct QuantizedLinear {
  static constexpr int64_t kRows = 96;
  static constexpr int64_t kDepth = 256;
  static constexpr int64_t kCols = 64;
  static constexpr int64_t kStreamedRows = 4;

  struct Tiles {
    float input[kRows * kDepth];
    float weight[kCols * kDepth];
    float transposed[kDepth * kCols];
    float sums[kRows * kCols];
  };
  static_assert(sizeof(Tiles) <= kLocalBytes);

  Buffer input;
  PackedWeight weight;
  Buffer bias;
  Buffer out;
  int64_t depth;
  int64_t cols;

  void Run(Chip& chip) const {
    const int64_t rows = out.count / cols;
    const Matrix x = Matrix::Dense(input.Read(chip).data, input.dtype, rows, depth);
    const Matrix y = Matrix::Dense(out.Write(chip).data, out.dtype, rows, cols);
    const loops::QuantizedWeight source = weight.Read(chip);
    Matrix terms = bias.Read(chip);
    terms.rows = rows;
    terms.row_stride = 0;

    const int64_t down = CeilDiv(rows, kRows);
    const int64_t across = CeilDiv(cols, kCols);
    const int64_t unpacking = down * cols * depth * weight.operations();
    const int64_t multiplying = 2 * rows * depth * cols;
    chip.CountSimd(unpacking, CeilDiv(unpacking, kProcessingElements));
    chip.CountMatrix(KR_DTYPE_FLOAT32, multiplying, CeilDiv(multiplying, kProcessingElements));

    const int64_t work = (depth + 1) * std::min(cols, kCols) * (1 + std::min(rows, kRows) / 8);
    threads::ParallelFor(down * across, work, [&](int64_t begin, int64_t end) {
      Tiles& local = PerThread<Tiles>();
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = i / across * kRows;
        const int64_t col = i % across * kCols;
        const Matrix target = y.Block(row, col, kRows, kCols);
        const Matrix sums = StandIn(target, KR_DTYPE_FLOAT32, local.sums);
        bias.present() ? CopyMatrix(sums, terms.Block(row, col, kRows, kCols))
                       : loops::FillWithZeros(sums);
        Accumulate(sums, x.Rows(row, kRows), source, col, local);
        WriteBack(target, sums);
      }
    });
  }

 private:
  // Adds the products of `x` with the weight's rows from `first` on.
  void Accumulate(const Matrix& sums, const Matrix& x, const loops::QuantizedWeight& source,
                  int64_t first, Tiles& local) const {
    const loops::ProductLoops& engine = ActiveLoops().product[KR_DTYPE_FLOAT32];
    ForEachPiece(0, depth, kDepth, [&](int64_t k, int64_t count) {
      const Matrix a = Staged(x.Cols(k, count), KR_DTYPE_FLOAT32, local.input);
      const Matrix w = Matrix::Dense(local.weight, KR_DTYPE_FLOAT32, sums.cols, count);
      for (int64_t j = 0; j < w.rows; ++j) {
        loops::DequantizeRun(w.At<float>(j), source, (first + j) * depth + k, count);
      }
      if (a.rows <= kStreamedRows) return engine.stream_columns(sums, a, w.Transposed(), true);
      engine.panel(sums, a, Staged(w.Transposed(), w.dtype, local.transposed), true, {});
    });
  }
};

void LaunchQuantizedLinear(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* input = args[0].as.tensor;
  Launch(call, QuantizedLinear{Buffer::Of(input), PackedWeight::Of(args + 1), Buffer::Of(args[5]),
                               Buffer::Of(results[0]), input->dl.shape[RankOf(input) - 1],
                               args[1].as.tensor->dl.shape[0]});
}

}  // namespace

void RegisterQuantized(const Registrar& registrar) {
  registrar.DeviceKernel("quantize", kDevice, 3, kKernel<LaunchQuantize>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("dequantize", kDevice, 5, kKernel<LaunchDequantize>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("quantized_linear", kDevice, 6, kKernel<LaunchQuantizedLinear>,
                         KR_KERNEL_CONTIGUOUS | KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::mtia
