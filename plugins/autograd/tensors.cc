#include "plugins/autograd/tensors.h"

#include "keyrail/sdk/format.h"
#include "libs/contracts/keys.h"

namespace keyrail::autograd {
namespace {

Tensor SummedTo(Sizes shape, Tensor gradient) {
  const Sizes from = ShapeOf(gradient.get());
  // An assigned value may have more axes than its destination, of size 1.
  const int added = from.size() - shape.size();
  KrValue axes[KR_MAX_RANK];
  int count = 0;
  for (int i = 0; i < from.size(); ++i) {
    const bool stretched =
        i < added || (!Known(from[i] == shape[i - added]) && GuardIfTrue(shape[i - added] == 1));
    if (stretched) axes[count++] = kr_int(i);
  }
  const bool only_leading = count == added;
  if (count > 0) gradient = "sum"_op(gradient, kr_list(axes, count), kr_none(), !only_leading);
  return RankOf(gradient.get()) == shape.size() ? gradient : Reshaped(gradient, shape);
}

}  // namespace

Type::Type(KrDType dtype, const KrDevice* device, Sizes shape)
    : dtype_(dtype), rank_(shape.size()), device_(device) {
  if (rank_ > kFew) many_.resize(rank_);
  std::copy_n(shape.raw(), rank_, rank_ > kFew ? many_.data() : few_);
  if (std::ranges::any_of(shape, &Size::is_symbolic)) symbols_ = Value::Copy(SizeList(shape));
}

bool Type::Describes(const KrTensor* x) const {
  return DTypeOf(x) == dtype_ && x->device == device_ && Require(Equal(ShapeOf(x), shape()));
}

std::string ToString(const Type& type) {
  return Concat(FormatType(type.dtype(), type.shape()), " on ", type.device()->label);
}

Tensor Filled(const Type& type, double number) {
  return "full"_op(SizeList(type.shape()), number, kr_dtype(type.dtype()), type.device());
}

Tensor Reshaped(const Tensor& x, Sizes shape) {
  return Known(Equal(ShapeOf(x.get()), shape)) ? x : "reshape"_op(x, SizeList(shape));
}

Tensor Converted(const Tensor& x, KrDType dtype, const KrDevice* device) {
  // A gradient has no scale of its own, so in so small a range it would usually become 0 or NaN.
  if (IsFloat8(dtype) && DTypeOf(x.get()) != dtype) {
    Fail(KR_ERROR_TYPE, "a gradient cannot pass through a tensor of dtype ", DTypeName(dtype),
         ", which has too little range for it; detach that tensor");
  }
  return DTypeOf(x.get()) == dtype && x->device == device ? x : "to"_op(x, device, kr_dtype(dtype));
}

Tensor FitTo(const Type& type, Tensor gradient) {
  if (!Known(Equal(ShapeOf(gradient.get()), type.shape()))) {
    gradient = SummedTo(type.shape(), std::move(gradient));
  }
  return Converted(gradient, type.dtype(), type.device());
}

Tensor Alias(KrTensor* x) {
  // Other modes know a tensor only if they have seen it made.
  if (((api->keys_active() | x->keys) & ~autograd_key->mask) == 0) return NewView(x, x->layout);
  const RecordingScope off(false);
  const ExcludeScope unwatched(captures_key->mask);
  Tensor alias = "slice"_op(x, ListValue({}));
  if (alias.get() != x) return alias;
  if (HasData(x)) return NewView(x, x->layout);
  Fail(KR_ERROR_RUNTIME, "autograd needs a new view of ", FormatValue(Borrow(x)),
       ", but a mode or a subclass answers slice with the tensor itself");
}

Tensor Owned(Tensor x) {
  // A subclass hides what it shares.
  const bool alone = kr_use_count(&x->object) == 1 && kr_use_count(&x->storage->object) == 1 &&
                     (x->keys & keys::kPythonSubclasses.mask()) == 0 &&
                     (x->storage->flags & KR_STORAGE_IMPORTED) == 0;
  const bool usable = (x->flags & KR_TENSOR_READ_ONLY) == 0 && Known(Contiguity(x.get()));
  return alone && usable ? std::move(x) : "copy"_op(x);
}

bool RepeatsElements(KrStorage* storage, const KrLayout& layout) {
  Tensor writable;
  Check(api->tensor_view(storage, &layout, 0, writable.Out()));
  const KrValue args[] = {Borrow(writable), kr_bool(false)};
  KrValue no_results[1];
  KrError* refusal = api->infer("strided_copy"_op.get(), args, nullptr, no_results);
  if (refusal != nullptr && refusal->code != KR_ERROR_VALUE) Throw(refusal);
  const bool repeats = refusal != nullptr;
  api->error_free(refusal);
  return repeats;
}

}  // namespace keyrail::autograd
