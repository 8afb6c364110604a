// The kernel of concat, for the usual case in which it only moves runs of bytes. Threads share the
// whole result, where a copy for each part would often be too small to share.
#include <cstring>

#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {
namespace {

// A strided copy is faster than calls of memcpy on shorter runs.
constexpr int64_t kShortRunBytes = 64;

KrError* Join(KrCall* /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const std::span<const KrValue> parts = ItemsOf(args[0]);
  const int axis = args[1].tag == KR_NONE ? 0 : AxisOf(args[1], out);
  const int64_t rows = Product(ShapeOf(out).first(axis)).raw();
  const int64_t size = out->itemsize;
  const int64_t width = out->numel / rows;
  const bool plain = std::ranges::all_of(parts, [&](const KrValue& part) {
    return DTypeOf(part.as.tensor) == DTypeOf(out) && IsContiguous(part.as.tensor);
  });
  if (!plain || (rows > 16 && width * size < std::ssize(parts) * kShortRunBytes)) {
    // Not thrown, since it happens every day.
    return api->error_new(KR_ERROR_DECLINED, "the parts need strided copies", nullptr);
  }
  const auto copy = [&](int64_t begin, int64_t end) {
    int64_t start = 0;  // Of a part, within a row.
    for (const KrValue& part : parts) {
      const int64_t length = part.as.tensor->numel / rows;
      for (int64_t row = begin / width; length > 0 && row * width + start < end; ++row) {
        const int64_t place = row * width + start;
        const int64_t first = std::max(place, begin);
        const int64_t last = std::min(place + length, end);
        if (first >= last) continue;
        std::memcpy(DataOf<std::byte>(out) + first * size,
                    DataOf<std::byte>(part.as.tensor) + (row * length + first - place) * size,
                    (last - first) * size);
      }
      start += length;
    }
  };
  return Protect([&] { ParallelFor(out->numel, 1, copy); });
}

}  // namespace

void RegisterJoining(const Registrar& registrar) {
  registrar.DeviceKernel("concat", kDevice, 2, Join, KR_KERNEL_RAW_OPERANDS, kEveryDType);
}

}  // namespace keyrail::cpu
