// max_pool2d, max_pool2d_indices and avg_pool2d.
#include "plugins/codegen/products/products.h"

namespace keyrail::codegen {
namespace {

// `averages` and `divisor` are the kernel's.
void Pool(const KrCall& call, const KrValue* args, const KrTensor* result, const KrValue& dilation,
          int averages, int64_t divisor) {
  if (result->numel == 0) return;
  const Queue queue(call);
  const KrTensor* input = args[0].as.tensor;
  const int rank = RankOf(input);
  Nest<1> planes;
  for (int i = 0; i < rank - 2; ++i)
    planes.Push({input->dl.shape[i], {strided::ByteStride(input, i)}});
  planes.Coalesce();
  std::array<int64_t, kImageMeasures + 2> axes[2] = {};
  for (const int axis : {0, 1}) {
    const auto window = strided::Window::OfPool(axis, args[1], args[2], args[3], dilation);
    std::ranges::copy(MeasuresOfImage(input, axis, window), axes[axis].begin());
    axes[axis][kImageMeasures] = window.taps;
    axes[axis].back() = result->dl.shape[rank - 2 + axis];
  }
  // A share passes over the taps of all its windows, most of which may be in a large one's padding.
  const bool is_shared =
      queue.dialect().is_serial() && axes[1][kImageMeasures] <= kMostPooledWindows;
  const int64_t share = is_shared ? kMostPooledWindows : 1;
  const int64_t shares = result->numel / axes[1].back() * CeilDiv(axes[1].back(), share);
  Launch(queue, "PoolWindows", {ComputeType(DTypeOf(input))}, input->numel)
      .Buffer("input", input)
      .DType("dtype", input)
      .AnyLoops("planes", planes)
      .Numbers("rows", axes[0])
      .Numbers("cols", axes[1])
      .Hint("averages", averages)
      .Number("divisor", divisor)
      .Buffer("result", result)
      .DType("result_dtype", result)
      .Number("shares", shares)
      .Number("share", share)
      .RunThreads(shares);
}

void MaxPool(KrCall& call, const KrValue* args, KrValue* results) {
  Pool(call, args, results[0].as.tensor, args[4], /*averages=*/0, /*divisor=*/0);
}

void AveragePool(KrCall& call, const KrValue* args, KrValue* results) {
  Pool(call, args, results[0].as.tensor, kr_none(), args[5].as.i != 0 ? 2 : 1,
       args[6].tag != KR_NONE ? args[6].as.i : 0);
}

}  // namespace

void AddPooling(const Operators& operators) {
  operators.Add("max_pool2d", 6, kKernel<MaxPool>);
  operators.Add("max_pool2d_indices", 6, kKernel<MaxPool>);
  operators.Add("avg_pool2d", 7, kKernel<AveragePool>);
}

}  // namespace keyrail::codegen
