// The operators that treat tensors as sets. They are made of sorts, searches and other operators.
#include "plugins/codegen/indexing/indexing.h"
#include "plugins/codegen/indexing/layouts.h"
#include "plugins/codegen/indexing/picks.h"
#include "plugins/codegen/indexing/sorting.h"

namespace keyrail::codegen {
namespace {

// `vector[begin:end]`
Tensor Between(const Tensor& vector, int64_t begin, int64_t end) {
  const KrValue bounds[] = {kr_int(begin), kr_int(end), kr_none()};
  return "slice"_op(vector, Borrow({kr_slice(bounds)}));
}

// Complex numbers go by which of their parts are NaN, then by the real part, and then by the other.
Tensor OrderOfVector(const Tensor& x) {
  if (KindOf(DTypeOf(x.get())) != Kind::kComplex) return "argsort"_op(x);
  const Tensor real = "real"_op(x);
  const Tensor imag = "imag"_op(x);
  Tensor order = "argsort"_op(imag);
  for (const Tensor& key : {real, "isnan"_op(imag), "isnan"_op(real)}) {
    order = "gather"_op(order, "argsort"_op("gather"_op(key, order, 0)), 0);
  }
  return order;
}

// The runs of equal elements in a sorted vector.
struct EqualRuns {
  EqualRuns(const Queue& queue, const Tensor& x)
      : order(OrderOfVector(x)),
        sorted("gather"_op(x, order, 0)),
        is_first(queue.Scratch(KR_DTYPE_BOOL, x->numel)) {
    if (x->numel == 0) return;
    Copy(queue, Between(is_first, 0, 1).get(), kr_bool(true));
    "not_equal.out"_op(Between(is_first, 1, x->numel), Between(sorted, 1, x->numel),
                       Between(sorted, 0, -1));
  }

  // For each element of the vector as it was, the number of its run.
  Tensor Numbers(const Queue& queue) const {
    Tensor numbers = queue.Scratch(KR_DTYPE_INT64, order->numel);
    const Tensor counted = "cumulative_sum"_op(is_first, 0, kr_dtype(KR_DTYPE_INT64));
    PutDistinct(queue, numbers.get(), order.get(), "subtract"_op(counted, 1).get());
    return numbers;
  }

  Tensor order;
  Tensor sorted;
  Tensor is_first;
};

void UniqueAll(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* x = args[0].as.tensor;
  const EqualRuns runs(queue, DenseVectorAs(queue, args[0], DTypeOf(x)));
  const Value places = "nonzero"_op.Invoke(runs.is_first);
  const Tensor starts = Tensor::Share(places->as.items[0].as.tensor);
  const int64_t count = starts->numel;
  const Tensor bounds = "concat"_op(
      Borrow({Borrow(starts), Borrow(DenseVectorAs(queue, kr_int(x->numel), KR_DTYPE_INT64))}));
  Tensor parts[] = {"gather"_op(runs.sorted, starts, 0), "gather"_op(runs.order, starts, 0),
                    NewView(runs.Numbers(queue).get(), MakeLayout(KR_DTYPE_INT64, ShapeOf(x))),
                    "subtract"_op(Between(bounds, 1, count + 1), starts)};
  for (Tensor& part : parts) *results++ = kr_tensor(part.Release());
}

bool IsWhole(const KrValue& operand) {
  if (operand.tag == KR_TENSOR) return !IsInexact(DTypeOf(operand.as.tensor));
  return operand.tag != KR_FLOAT && operand.tag != KR_COMPLEX;
}

void IsIn(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  // An int64 and a uint64 promote to float64, which would round them, so their bits are compared.
  const bool is_mixed = IsInexact(call.promoted_dtype) && IsWhole(args[0]) && IsWhole(args[1]);
  const KrDType dtype = is_mixed ? KrDType{KR_DTYPE_INT64} : call.promoted_dtype;
  queue.Require(dtype);
  Tensor sought = DenseVectorAs(queue, args[0], dtype);
  Tensor members = DenseVectorAs(queue, args[1], dtype);
  if (KindOf(dtype) == Kind::kComplex) {
    // No key is wide enough, so each number is replaced by that of its run.
    const Tensor both = "concat"_op(Borrow({Borrow(sought), Borrow(members)}));
    const Tensor numbers = EqualRuns(queue, both).Numbers(queue);
    members = Between(numbers, sought->numel, both->numel);
    sought = Between(numbers, 0, sought->numel);
  }
  Search(queue, "sort"_op(members).get(), sought.get(),
         args[2].as.i != 0 ? kWhetherMissing : kWhetherFound, results[0].as.tensor, is_mixed);
}

}  // namespace

void AddSets(const Operators& operators) {
  operators.Add("isin", 3, kKernel<IsIn>, KR_KERNEL_RAW_OPERANDS);
  operators.Add("unique_all", 1, kKernel<UniqueAll>, KR_KERNEL_MAKES_RESULTS);
}

}  // namespace keyrail::codegen
