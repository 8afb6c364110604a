// The DMA engine: `strided_copy`, the one kernel that takes any layout. It moves and fills elements
// of every dtype, but converts only between those that the device computes in.
#include "keyrail/sdk/element.h"
#include "plugins/mtia/kernels.h"

namespace keyrail::mtia {
namespace {

// Strides in bytes, of the destination and then of the source.
using Axis = strided::Axis<2>;

// The axes follow it, outermost first.
struct StridedCopy {
  Address to;
  Address from;  // No handle: the source is `number`.
  KrDType to_dtype;
  KrDType from_dtype;
  int64_t rank;
  alignas(8) std::byte number[16];

  void Run(Chip& chip) const {
    strided::Nest<2> nest;
    for (const Axis& axis : std::span(ArrayAfter<Axis>(this), rank)) nest.Push(axis);
    const Reach read = ReachOf(nest, 1, ItemSize(from_dtype));
    const Reach written = ReachOf(nest, 0, ItemSize(to_dtype));
    const std::byte* source = from.handle != 0
                                  ? chip.Read(from + read.start, read.span, read.moved) - read.start
                                  : number;
    std::byte* target = chip.Write(to + written.start, written.span, written.moved) - written.start;

    const Axis columns = nest.TakeInnermost();
    nest.SortBy(1);
    const Axis rows = nest.TakeInnermost();
    for (int64_t outer = 0, count = nest.count(); outer < count; ++outer) {
      const auto offsets = nest.OffsetsAt(outer);
      const auto side = [&](const std::byte* start, KrDType dtype, int k) -> Matrix {
        return {const_cast<std::byte*>(start) + offsets[k],
                dtype,
                rows.size,
                columns.size,
                rows.strides[k],
                columns.strides[k]};
      };
      CopyMatrix(side(target, to_dtype, 0), side(source, from_dtype, 1));
    }
  }

 private:
  // In bytes. `start` counts from the first element, and is not positive.
  struct Reach {
    int64_t start;
    int64_t span;
    int64_t moved;
  };

  static Reach ReachOf(const strided::Nest<2>& nest, int side, int itemsize) {
    Reach reach = {0, itemsize, itemsize};
    for (int i = 0; i < nest.rank(); ++i) {
      const int64_t distance = (nest[i].size - 1) * nest[i].strides[side];
      reach.start += std::min<int64_t>(distance, 0);
      reach.span += std::abs(distance);
      if (distance != 0) reach.moved *= nest[i].size;
    }
    return reach;
  }
};

void LaunchStridedCopy(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* to = args[0].as.tensor;
  const KrTensor* from = TensorOf(args[1]);
  StridedCopy command = {Address::Of(to), {}, DTypeOf(to), DTypeOf(from != nullptr ? from : to)};
  for (const KrDType dtype : {command.from_dtype, command.to_dtype}) {
    if (command.to_dtype != command.from_dtype && !IsNative(dtype)) {
      Fail(KR_ERROR_DECLINED, kDevice, " has no ", DTypeName(dtype), ", so it cannot convert ",
           DTypeName(command.from_dtype), " to ", DTypeName(command.to_dtype));
    }
  }
  if (from != nullptr) {
    command.from = Address::Of(from);
  } else {
    StoreElement(args[1], command.to_dtype, command.number);
  }
  strided::Nest<2> nest;
  for (int i = 0; i < RankOf(to); ++i) {
    const int64_t step = from != nullptr ? strided::BroadcastStride(from, i, RankOf(to)) : 0;
    nest.Push({to->dl.shape[i], {strided::ByteStride(to, i), step}});
  }
  nest.SortBy(0);
  nest.Coalesce();
  command.rank = nest.rank();
  Launch(call, command, std::span(&nest[0], nest.rank()));
}

}  // namespace

void RegisterDma(const Registrar& registrar) {
  registrar.DeviceKernel("strided_copy", kDevice, 2, kKernel<LaunchStridedCopy>,
                         KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS, kEveryDType);
}

}  // namespace keyrail::mtia
