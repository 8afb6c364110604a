// The kernel of concat, which copies several parts in one launch.
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/kernels/indexing_interface.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

// A copy for each part is quicker where a large result alternates between them in short runs.
constexpr int64_t kShortJoinedRunBytes = 64;
constexpr int64_t kSmallJoin = 1024;

// Copies up to kJoinedParts parts to `out`, from `start` on along the axis. Gives where they end.
int64_t JoinSome(const Queue& queue, std::span<const KrTensor* const> parts, const KrTensor* out,
                 int axis, int64_t start) {
  constexpr int kOut = kJoinedParts;
  constexpr int kDistance = kOut + 1;
  const int64_t out_step = out->dl.strides[axis] * out->itemsize;
  const Place target(out, start * out_step);
  // The last part stands in for those that are missing, which start at the end.
  const auto part_at = [&](size_t k) { return parts[std::min(k, parts.size() - 1)]; };
  Place places[kJoinedParts];
  int64_t starts[kJoinedParts + 1] = {};
  int64_t shifts[kJoinedParts] = {};
  int64_t length = 0;
  uint64_t misfit = target.alignment_bits;
  for (size_t k = 0; k < kJoinedParts; ++k) {
    places[k] = part_at(k);
    shifts[k] = length * strided::ByteStride(part_at(k), axis);
    if (k < parts.size()) length += parts[k]->dl.shape[axis];
    starts[k + 1] = length * out_step;
    misfit |= places[k].alignment_bits | shifts[k] | starts[k + 1];
  }
  Nest<kDistance + 1> nest;
  for (int i = 0; i < RankOf(out); ++i) {
    strided::Axis<kDistance + 1> each = {i == axis ? length : out->dl.shape[i], {}};
    for (int k = 0; k < kJoinedParts; ++k) each.strides[k] = strided::ByteStride(part_at(k), i);
    each.strides[kOut] = strided::ByteStride(out, i);
    each.strides[kDistance] = i >= axis ? each.strides[kOut] : 0;
    nest.Push(each);
  }
  nest.Coalesce();
  const int64_t work = nest.count();
  const int64_t size = WidenElements(nest, kDistance + 1, out->itemsize, misfit);
  RunItems(queue,
           Launch(queue, "JoinParts", {}, work)
               .Buffer("out", target)
               .Buffers("parts", places)
               .Numbers("starts", starts)
               .Numbers("shifts", shifts)
               .Loops("loops", nest)
               .Hint("size", size),
           nest.count());
  return start + length;
}

KrError* Join(KrCall* call, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  absl::InlinedVector<const KrTensor*, kJoinedParts> parts;
  bool pays = args[1].tag != KR_NONE;
  for (const KrValue& part : ItemsOf(args[0])) {
    if (part.as.tensor->numel == 0) continue;
    parts.push_back(part.as.tensor);
    pays &= DTypeOf(part.as.tensor) == DTypeOf(out);
  }
  const int axis = pays ? AxisOf(args[1], out) : 0;
  const int64_t row_bytes = Product(ShapeOf(out).last(RankOf(out) - axis)).raw() * out->itemsize;
  if (!pays || parts.size() < 2 ||
      (out->numel > kSmallJoin && row_bytes < std::ssize(parts) * kShortJoinedRunBytes)) {
    // Not thrown, since it happens every day.
    return api->error_new(KR_ERROR_DECLINED, "each part is better copied on its own", nullptr);
  }
  return Protect([&] {
    int64_t start = 0;
    for (std::span<const KrTensor* const> rest = parts; !rest.empty();) {
      const size_t taken = std::min<size_t>(rest.size(), kJoinedParts);
      start = JoinSome(Queue(*call), rest.first(taken), out, axis, start);
      rest = rest.subspan(taken);
    }
  });
}

}  // namespace

void AddJoining(const Operators& operators) {
  operators.Add("concat", 2, Join, KR_KERNEL_RAW_OPERANDS, nullptr, /*takes_float8=*/true);
}

}  // namespace keyrail::codegen
