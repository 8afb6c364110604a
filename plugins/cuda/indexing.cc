// Gathers, scatters, selections and checks. A bad index or value is reported by the next wait.
#include "libs/failed_check/failed_check.h"
#include "libs/strided/common_shape.h"
#include "plugins/cuda/launch.h"

namespace keyrail::cuda {
namespace {

using strided::BroadcastStride;
using strided::ByteStride;

Settings SettingsOf(Family family) { return {.family = family, .compute = kInt64}; }

IndexedAxis AxisIn(const KrTensor* x, int axis, const KrTensor* indices) {
  return {AddressOf(indices), x->dl.shape[axis], ByteStride(x, axis), axis};
}

// The offset in a tensor of each point that indices pick, and room for the table of `Claim` if
// asked.
class Points {
 public:
  // The indices are for the axes of `x` from `first` on, and broadcast to `shape`.
  Points(const Launcher& launcher, const KrTensor* x, int first, std::span<const KrValue> indices,
         Sizes shape, bool with_table = false)
      : count_(Product(shape).raw()),
        table_size_(with_table ? static_cast<int64_t>(std::bit_ceil<uint64_t>(2 * count_)) : 0),
        words_(launcher.Scratch(KR_DTYPE_UINT64,
                                1 + count_ + (with_table ? count_ + 2 * table_size_ : 0))) {
    launcher.FillWithZeros(words_.get());
    for (const KrValue& given : indices) {
      const KrTensor* index = given.as.tensor;
      Nest<1> nest;
      for (int i = 0; i < shape.size(); ++i)
        nest.Push({shape[i].raw(), {BroadcastStride(index, i, shape.size())}});
      nest.Coalesce();
      Settings settings = SettingsOf(kResolveFamily);
      settings.in[0] = DTypeOf(index);
      Resolve p = {offsets(), failed(), count_, AxisIn(x, first++, index),
                   launcher.stream().NewFaultSlot()};
      settings.rank = Describe(nest, p.layout, settings);
      launcher.Launch(settings, p, count_);
    }
  }

  uint64_t* failed() const { return AddressOf<uint64_t>(words_.get()); }
  int64_t* offsets() const { return reinterpret_cast<int64_t*>(failed() + 1); }
  Claim claim() const {
    if (table_size_ == 0) return {offsets()};
    uint64_t* slots = failed() + 1 + count_;
    return {
        offsets(), slots, slots + count_, slots + count_ + table_size_, table_size_ - uint64_t{1},
        count_};
  }

 private:
  int64_t count_;
  int64_t table_size_;
  Tensor words_;
};

void LaunchGather(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* indices = args[1].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  const int axis = AxisOf(args[2], x);
  if (indices->numel == 0) return;
  const Launcher launcher(call);
  if (out->numel == 0) {
    const Points checked(launcher, x, axis, std::span(&args[1], 1), ShapeOf(indices));
    return;
  }
  Nest<2> nest;
  for (int i = 0; i < RankOf(x); ++i) {
    if (i != axis) nest.Push({x->dl.shape[i], {ByteStride(x, i), 0}});
    for (int k = 0; i == axis && k < RankOf(indices); ++k) {
      nest.Push({indices->dl.shape[k], {0, ByteStride(indices, k)}});
    }
  }
  nest.Coalesce();
  Gather p = {AddressOf(x), AddressOf(out), 0, AxisIn(x, axis, indices),
              launcher.stream().NewFaultSlot()};
  // Whole rows, such as embeddings, move sixteen bytes at a time.
  const strided::Axis<2> line = nest.TakeInnermost();
  const int64_t most = kPackBytes / x->itemsize;
  const bool packs = line.size % most == 0 && line.strides[1] == 0 &&
                     IsPackable(nest, line, 0, p.table, x->itemsize, most) &&
                     (reinterpret_cast<uintptr_t>(p.out) | p.axis.stride) % kPackBytes == 0;
  const int64_t pack = packs ? most : 1;
  nest.Push({line.size / pack, {line.strides[0] * pack, line.strides[1]}});
  p.count = nest.count();
  Settings settings = SettingsOf(kGatherFamily);
  settings.in[0] = DTypeOf(indices);
  settings.out = DTypeOfSize(x->itemsize * pack);
  settings.rank = Describe(nest, p.layout, settings);
  launcher.Launch(settings, p, p.count);
}

void LaunchPut(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* x = args[0].as.tensor;
  const KrTensor* values = args[2].as.tensor;
  const std::span<const KrValue> indices = ItemsOf(args[1]);
  const int begin = AxisOf(args[3], x);
  const int end = begin + static_cast<int>(indices.size());
  const SizeVector shape = strided::CommonShape(indices);
  int64_t later_points = Product(shape).raw();
  if (later_points == 0) return;
  const Launcher launcher(call);
  const int rank = RankOf(x) - (end - begin) + shape.size();
  // If every point gets the same values, it does not matter which of repeated ones writes last.
  bool order_matters = false;
  for (int i = 0; i < shape.size(); ++i)
    order_matters |= BroadcastStride(values, begin + i, rank) != 0;
  const Points points(launcher, x, begin, indices, shape, order_matters);
  if (x->numel == 0) return;

  Nest<3> nest;
  int selected_axis = 0;
  const auto add = [&](int64_t size, int64_t in_x, int64_t in_points) {
    nest.Push({size, {in_x, BroadcastStride(values, selected_axis++, rank), in_points}});
  };
  for (int i = 0; i < begin; ++i) add(x->dl.shape[i], ByteStride(x, i), 0);
  for (const Size size : Sizes(shape)) add(size.raw(), 0, later_points /= size.raw());
  for (int i = end; i < RankOf(x); ++i) add(x->dl.shape[i], ByteStride(x, i), 0);
  nest.Coalesce();
  Put p = {AddressOf(x), AddressOf(values), points.failed(), nest.count(), points.claim()};
  Settings settings = SettingsOf(kPutFamily);
  settings.out = DTypeOfSize(x->itemsize);
  settings.rank = Describe(nest, p.layout, settings);
  launcher.Launch(SettingsOf(kClaimFamily), p.claim, p.claim.count);
  launcher.Launch(settings, p, p.count);
}

Tensor Flattened(const KrValue& x) { return "reshape"_op(x, Borrow({kr_int(-1)})); }

// Each position of a vector of counts, as often as its count says. Making one waits for the device.
class Repetition {
 public:
  explicit Repetition(const Tensor& counts)
      : ends_("cumulative_sum"_op(counts, 0, kr_dtype(KR_DTYPE_INT64))) {
    if (counts->numel > 0) total_ = "item"_op.Invoke("slice"_op(ends_, Borrow({kr_int(-1)})))->as.i;
  }

  int64_t total() const { return total_; }

  // Writes `position / divisor % modulus`.
  void Write(const KrCall& call, const KrTensor* out, int64_t divisor = 1,
             int64_t modulus = INT64_MAX) const {
    const Expand p = {AddressOf<int64_t>(ends_.get()),
                      AddressOf<int64_t>(out),
                      ends_->numel,
                      total_,
                      divisor,
                      modulus};
    Launcher(call).Launch(SettingsOf(kExpandFamily), p, total_);
  }

 private:
  Tensor ends_;
  int64_t total_ = 0;
};

KrTensor* Allocated(const KrValue& result, int64_t count) {
  Check(api->result_allocate(result.as.tensor, &count));
  return result.as.tensor;
}

void Nonzero(KrCall& call, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const Repetition places(
      Flattened(DTypeOf(x) == KR_DTYPE_BOOL ? args[0] : Borrow("not_equal"_op(x, 0))));
  int64_t divisor = 1;
  for (int i = RankOf(x) - 1; i >= 0; divisor *= x->dl.shape[i--]) {
    places.Write(call, Allocated(results[0].as.items[i], places.total()), divisor, x->dl.shape[i]);
  }
}

void MaskedSelect(KrCall& call, const KrValue* args, KrValue* results) {
  const Repetition places(Flattened(args[1]));
  const Tensor indices = Launcher(call).Scratch(KR_DTYPE_INT64, places.total());
  places.Write(call, indices.get());
  const Tensor x = Flattened(args[0]);
  const KrValue operands[] = {Borrow(x), Borrow(indices), kr_int(0)};
  Allocated(results[0], places.total());
  LaunchGather(call, operands, results);
}

void RepeatIndices(KrCall& call, const KrValue* args, KrValue* results) {
  const Tensor counts = Tensor::Share(args[0].as.tensor);
  if (counts->numel > 0) {
    const Value least = "item"_op.Invoke("min"_op(counts));
    const Value most = "item"_op.Invoke("max"_op(counts));
    if (least->as.i < 0 || most->as.u > static_cast<uint64_t>(INT64_MAX / counts->numel)) {
      Fail(KR_ERROR_DECLINED, "a count is negative, or their sum may overflow");
    }
  }
  const Repetition places(counts);
  places.Write(call, Allocated(results[0], places.total()));
}

void LaunchCheckAll(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* condition = args[0].as.tensor;
  const KrTensor* values = TensorOf(args[2]);
  const Launcher launcher(call);
  const int32_t check = NumberOfCheck({failed_check::CodeOf(args[3]),
                                       values != nullptr ? DTypeOf(values) : KR_DTYPE_NONE,
                                       std::string(StringOf(args[1]))});
  const Verify p = {AddressOf(condition), AddressOf(values), condition->numel, check,
                    launcher.stream().NewFaultSlot()};
  Settings settings = SettingsOf(kVerifyFamily);
  settings.out = DTypeOfSize(values != nullptr ? values->itemsize : 1);
  launcher.Launch(settings, p, p.count);
}

}  // namespace

void RegisterIndexing(const Registrar& registrar) {
  registrar.DeviceKernel("gather", kDevice, 3, kKernel<LaunchGather>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("index_put_", kDevice, 4, kKernel<LaunchPut>);
  registrar.DeviceKernel("nonzero", kDevice, 1, kKernel<Nonzero>);
  registrar.DeviceKernel("masked_select", kDevice, 2, kKernel<MaskedSelect>);
  registrar.DeviceKernel("repeat_indices", kDevice, 1, kKernel<RepeatIndices>);
  registrar.DeviceKernel("check_all", kDevice, 4, kKernel<LaunchCheckAll>, KR_KERNEL_CONTIGUOUS);
}

}  // namespace keyrail::cuda
