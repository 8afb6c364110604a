// The operators that check a mask, or whose result is as long as a mask or some counts say. The
// latter wait for the device, to learn that length.
#include "libs/failed_check/failed_check.h"
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/indexing/sorting.h"
#include "plugins/codegen/runtime/items.h"

namespace keyrail::codegen {
namespace {

void CheckAll(KrCall& call, const KrValue* args, KrValue* /*results*/) {
  const KrTensor* condition = args[0].as.tensor;
  const KrTensor* values = TensorOf(args[2]);
  const auto describe = [code = failed_check::CodeOf(args[3]),
                         message = std::string(StringOf(args[1])),
                         dtype = values != nullptr ? DTypeOf(values) : KrDType{KR_DTYPE_NONE}](
                            int64_t bits) -> Failure {
    return {code, failed_check::Describe(message, dtype, &bits)};
  };
  const Queue queue(call);
  RunItems(queue,
           Launch(queue, "CheckAllTrue", {}, /*work=*/0)
               .Buffer("condition", condition)
               .Buffer("values", values)
               .Number("size", values != nullptr ? values->itemsize : 0)
               .Check("fault", describe),
           condition->numel);
}

int64_t LastOf(const Tensor& totals) {
  if (totals->numel == 0) return 0;
  return "item"_op.Invoke("slice"_op(totals, Borrow({kr_int(-1)})))->as.i;
}

const KrTensor* WithLength(const KrValue& result, int64_t length) {
  Check(api->result_allocate(result.as.tensor, &length));
  return result.as.tensor;
}

// Where a tensor is not zero. It is counted in chunks, so that each knows where its part goes.
class TruePlaces {
 public:
  TruePlaces(const Queue& queue, const KrValue& x)
      : queue_(queue),
        mask_(DenseAs(queue, x, KR_DTYPE_BOOL)),
        chunk_(queue.dialect().is_serial() ? kSerialChunk : kParallelChunk) {
    const Tensor counts = queue.Scratch(KR_DTYPE_INT64, CeilDiv(mask_->numel, chunk_));
    RunOverChunks(Launch(queue, "CountTrueInChunks", {}, /*work=*/0).Buffer("counts", counts));
    ends_ = counts->numel > 1 ? "cumulative_sum"_op(counts) : counts;
    total_ = LastOf(ends_);
  }

  int64_t total() const { return total_; }

  // The elements of a contiguous `x` at those places, or with none the row-major positions.
  void Write(const KrTensor* out, const KrTensor* x = nullptr) const {
    if (total_ == 0) return;
    RunOverChunks(Launch(queue_, "KeepWhereTrue", {}, mask_->numel)
                      .Buffer("ends", ends_)
                      .Buffer("x", x)
                      .Hint("size", x != nullptr ? x->itemsize : 0)
                      .Buffer("out", out));
  }

 private:
  static constexpr int64_t kSerialChunk = 4096;
  static constexpr int64_t kParallelChunk = 16;

  void RunOverChunks(Launch& launch) const {
    launch.Buffer("mask", mask_).Number("length", mask_->numel).Number("chunk", chunk_);
    RunItems(queue_, launch, CeilDiv(mask_->numel, chunk_), chunk_);
  }

  const Queue& queue_;
  Tensor mask_;
  int64_t chunk_;
  Tensor ends_;
  int64_t total_ = 0;
};

void Nonzero(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* x = args[0].as.tensor;
  const TruePlaces places(queue, args[0]);
  if (RankOf(x) == 1) return places.Write(WithLength(results[0].as.items[0], places.total()));
  const Tensor positions = queue.Scratch(KR_DTYPE_INT64, places.total());
  places.Write(positions.get());
  for (int i = 0; i < RankOf(x); ++i) {
    RunItems(queue,
             Launch(queue, "UnravelPositions", {}, /*work=*/0)
                 .Buffer("positions", positions)
                 .Number("stride", Product(ShapeOf(x).last(RankOf(x) - 1 - i)).raw())
                 .Number("size", x->dl.shape[i])
                 .Buffer("out", WithLength(results[0].as.items[i], places.total())),
             places.total());
  }
}

void MaskedSelect(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const Tensor x = DenseAs(queue, args[0], DTypeOf(args[0].as.tensor));
  const TruePlaces places(queue, args[1]);
  places.Write(WithLength(results[0], places.total()), x.get());
}

Failure BadRepeatCount(int64_t count) {
  return {KR_ERROR_VALUE, count < 0 ? Concat("cannot repeat ", count, " times")
                                    : Concat("the sum of the counts overflows at ", count)};
}

void RepeatIndices(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const Tensor counts = DenseAs(queue, args[0], KR_DTYPE_INT64);
  const Tensor ends = "cumulative_sum"_op(counts);
  RunItems(queue,
           Launch(queue, "CheckRepeatCounts", {}, /*work=*/0)
               .Buffer("counts", counts)
               .Buffer("ends", ends)
               .Check("fault", BadRepeatCount),
           counts->numel);
  Search(queue, ends.get(), nullptr, kPlaceAfterEquals, WithLength(results[0], LastOf(ends)));
}

}  // namespace

void AddMasks(const Operators& operators) {
  operators.Add("check_all", 4, kKernel<CheckAll>, KR_KERNEL_CONTIGUOUS);
  operators.Add("nonzero", 1, kKernel<Nonzero>);
  operators.Add("masked_select", 2, kKernel<MaskedSelect>, 0, nullptr, /*takes_float8=*/true);
  operators.Add("repeat_indices", 1, kKernel<RepeatIndices>);
}

}  // namespace keyrail::codegen
