// Copies: between layouts, dtypes and devices.

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/element.h"
#include "libs/contracts/keys.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {
namespace {

void CopyBytes(KrTensor* to, const KrTensor* from) {
  Check(api->storage_copy(to->storage, to->dl.byte_offset, from->storage, from->dl.byte_offset,
                          to->numel * to->itemsize));
}

// Rearranges and converts on the host's side where there is one, since only the host is sure to
// have the kernels. Between the devices go the elements alone.
void AssignAcrossDevices(KrTensor* to, KrTensor* from) {
  Tensor packed = IsHost(from->device) ? CastTo(from, DTypeOf(to)) : Tensor::Share(from);
  packed = Contiguous(packed.get());
  if (AreRowMajorAlike(to, packed.get())) {
    CopyBytes(to, packed.get());
    return;
  }
  const Tensor landed = NewTensor(to->device, MakeLayout(DTypeOf(packed.get()), ShapeOf(from)));
  CopyBytes(landed.get(), packed.get());
  Assign(to, Borrow(landed));
}

// A few contiguous bytes of host memory take far less time to write than a second dispatch does.
bool AssignFewBytes(KrTensor* to, const KrValue& source) {
  constexpr int64_t kFewBytes = 256;
  const int64_t nbytes = to->numel * to->itemsize;
  if (nbytes == 0 || nbytes > kFewBytes || !IsHost(to->device) || !IsContiguous(to)) return false;
  if (const KrTensor* from = TensorOf(source)) {
    if (!AreRowMajorAlike(to, from)) return false;
    std::memmove(kr_tensor_data(to), kr_tensor_data(from), nbytes);
    return true;
  }
  VisitStoredDType(DTypeOf(to), [&]<typename T>() {
    std::fill_n(DataOf<T>(to), to->numel, NumberAs<T>(source));
  });
  return true;
}

void StridedCopyRule(KrCall&, const KrValue* args, KrValue*) {
  const Sizes to = ShapeOf(args[0].as.tensor);
  if (!BroadcastsTo(ShapeOfOperand(args[1]), to)) {
    Fail(KR_ERROR_VALUE, "cannot broadcast shape ", ShapeOfOperand(args[1]), " into shape ", to);
  }
}

void CopyIntoRule(KrCall&, const KrValue* args, KrValue* results) {
  CheckAssignable(DTypeOf(args[0].as.tensor), ShapeOf(args[0].as.tensor), args[1]);
  results[0] = kr_tensor(Tensor::Share(args[0].as.tensor).Release());
}

void CopyInto(KrCall&, const KrValue* args, KrValue*) {
  // `x[i] += y` ends by assigning a view to itself.
  const KrTensor* source = TensorOf(args[1]);
  if (source != nullptr && api->tensor_overlap(args[0].as.tensor, source) == KR_OVERLAP_SAME)
    return;
  Assign(args[0].as.tensor, args[1]);
}

Tensor Fill(const KrValue* args) {
  if (ShapeOfOperand(args[1]).size() > 0) {
    Fail(KR_ERROR_VALUE, "the value must be a number or 0-d, not of shape ",
         ShapeOfOperand(args[1]));
  }
  return "copy_"_op(args[0], args[1]);
}

void CopyRule(KrCall& call, const KrValue* args, KrValue* results) {
  results[0] = NewResult(call, DTypeOf(args[0].as.tensor), ShapeOf(args[0].as.tensor));
}

void CastRule(KrCall& call, const KrValue* args, KrValue* results) {
  const auto dtype = static_cast<KrDType>(args[1].as.i);
  const Sizes shape = ShapeOf(args[0].as.tensor);
  CheckAssignable(dtype, shape, args[0]);
  results[0] = NewResult(call, dtype, shape, StridesLike({args, 1}, shape));
}

void RestrideRule(KrCall& call, const KrValue* args, KrValue* results) {
  const Sizes shape = ShapeOf(args[0].as.tensor);
  const SizeVector strides = SizeVector::Of(args[1]);
  bool valid = strides.size() == shape.size();
  for (const Size stride : Sizes(strides)) valid = valid && Require(stride >= 0);
  if (!valid)
    Fail(KR_ERROR_VALUE, "cannot lay out shape ", shape, " with strides ", Sizes(strides));
  results[0] = NewResult(call, DTypeOf(args[0].as.tensor), shape, strides);
  CheckDistinctElements(results[0].as.tensor);
}

void CopyToResult(KrCall&, const KrValue* args, KrValue* results) {
  Assign(results[0].as.tensor, args[0]);
}

// Converts while the tensor is on the host, if it ever is: a device may lack the other dtype.
Tensor Convert(KrTensor* x, const KrDevice* device, KrDType dtype) {
  return IsHost(x->device) ? MoveTo(CastTo(x, dtype).get(), device)
                           : CastTo(MoveTo(x, device).get(), dtype);
}

const KrDevice* DeviceOr(const KrValue& argument, const KrTensor* x) {
  return argument.tag == KR_DEVICE ? argument.as.device : x->device;
}

Tensor AsType(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  Tensor converted = Convert(x, DeviceOr(args[3], x), static_cast<KrDType>(args[1].as.i));
  return converted.get() == x && args[2].as.i != 0 ? "cast"_op(x, args[1]) : std::move(converted);
}

Tensor To(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  return Convert(x, DeviceOr(args[1], x), DTypeOr(args[2], DTypeOf(x)));
}

Tensor TypeAs(const KrValue* args) {
  return Convert(args[0].as.tensor, args[1].as.tensor->device, DTypeOf(args[1].as.tensor));
}

Tensor MakeContiguous(const KrValue* args) {
  KrTensor* x = args[0].as.tensor;
  // The gradient with respect to the result depends on whether it is `x` itself.
  if ((x->flags & KR_TENSOR_SYMBOLIC) != 0 && (x->keys & keys::kAutograd.mask()) != 0) {
    Require(!Contiguity(x));
  }
  return Contiguous(x);
}

// The destination is not read.
Cost OverwriteCost(const KrValue* args, const KrValue* /*results*/) {
  return {.bytes = BytesIn(args[0]) + BytesIn(args[1])};
}

}  // namespace

void Assign(KrTensor* to, const KrValue& source) {
  KrTensor* from = TensorOf(source);
  if (from != nullptr && RankOf(from) > RankOf(to)) {
    const int rank = RankOf(to);
    Assign(to, Borrow(NewView(from, MakeLayout(DTypeOf(from), ShapeOf(from).last(rank),
                                               StridesOf(from).last(rank), from->layout.offset))));
  } else if (from != nullptr && from->device != to->device) {
    AssignAcrossDevices(to, from);
  } else if (!AssignFewBytes(to, source)) {
    "strided_copy"_op.Invoke(to, source);
  }
}

void CheckDistinctElements(KrTensor* view) {
  const KrValue args[] = {kr_tensor(view), kr_bool(0)};
  KrValue no_results[1];
  Check(api->infer("strided_copy"_op.get(), args, nullptr, no_results));
}

void DefineCopies(const Registrar& registrar) {
  Define(registrar,
         {.schema = "strided_copy(Tensor(a!) to, Operand source) -> ()",
          .doc = "Writes `source`, a number or a tensor on the same device, to each element of "
                 "`to`. It broadcasts, converts as `cast` does, and takes any strides on both "
                 "sides. Every other copy within a device is made of this one.",
          .tags = KR_OP_HOST_COPY,
          .rule = kKernel<StridedCopyRule>,
          .cost = OverwriteCost,
          .takes_float8 = true});
  Define(registrar, {.schema = "copy_(Tensor(a!) x, Operand source) -> Tensor(a!)",
                     .doc = "Overwrites `x` with `source`, which is broadcast and converted, and "
                            "may be on any device.",
                     .tags = KR_OP_CROSS_DEVICE,
                     .rule = kKernel<CopyIntoRule>,
                     .generic = kKernel<CopyInto>,
                     .generic_flags = KR_KERNEL_IN_PLACE,
                     .cost = OverwriteCost,
                     .python = "Tensor"});
  Define(registrar, {.schema = "fill_(Tensor(a!) x, Operand value) -> Tensor(a!)",
                     .doc = "Sets every element to `value`, a number or a 0-d tensor.",
                     .decomposition = kReturns<Fill>,
                     .python = "Tensor"});

  Define(registrar, {.schema = "copy(Tensor x) -> Tensor",
                     .doc = "A row-major copy.",
                     .rule = kKernel<CopyRule>,
                     .generic = kKernel<CopyToResult>,
                     .python = "kr Tensor"});
  const auto copy = [&](const char* schema, const char* doc, KrKernel rule, uint64_t tags = 0) {
    Define(registrar, {schema, doc, tags, 0, rule, nullptr, kKernel<CopyToResult>});
  };
  copy("cast(Tensor x, DType dtype) -> Tensor",
       "A copy in another dtype, with its axes in the same order in memory. A float becomes an "
       "integer by truncation, and is then the nearest integer that the dtype holds, or 0 for NaN. "
       "Integers wrap. Complex numbers cannot become real ones.",
       kKernel<CastRule>);
  copy("restride(Tensor x, SymInt[] strides) -> Tensor",
       "A copy that is laid out with these strides, which count elements.", kKernel<RestrideRule>);
  copy("transfer(Tensor x, Device device) -> Tensor", "A row-major copy on a device.",
       kKernel<CopyRule>, KR_OP_DEVICE_ARGUMENT);
  copy("literal(Tensor data, Device? device=None) -> Tensor",
       "A copy of `data`, which holds values that the program spelled out, as in `asarray([1, "
       "2])`. It lets a mode tell them from a tensor that came from outside.",
       kKernel<CopyRule>, KR_OP_FACTORY | KR_OP_LITERAL | KR_OP_DEVICE_ARGUMENT);

  const auto composite = [&](const char* schema, const char* doc, const char* python,
                             KrKernel decomposition, uint64_t tags = KR_OP_DEVICE_ARGUMENT) {
    Define(registrar, {.schema = schema,
                       .doc = doc,
                       .tags = tags,
                       .decomposition = decomposition,
                       .python = python});
  };
  composite("astype(Tensor x, DType dtype, *, bool copy=True, Device? device=None) -> Tensor",
            "`x` converted to `dtype`, as by `cast`. With `copy=False` it is `x` itself if nothing "
            "changes. NumPy's `astype`.",
            "kr Tensor", kReturns<AsType>);
  composite("to(Tensor x, Device? device=None, DType? dtype=None) -> Tensor",
            "`x` on that device and in that dtype; `x` itself if nothing changes. PyTorch's `to`.",
            nullptr, kReturns<To>);
  composite("type_as(Tensor x, Tensor other) -> Tensor",
            "`x` with the dtype and device of `other`. PyTorch's `type_as`.", "Tensor",
            kReturns<TypeAs>, KR_OP_CROSS_DEVICE);
  composite("contiguous(Tensor x) -> Tensor",
            "`x` itself if it is row-major with no gaps, and otherwise a copy that is.", "Tensor",
            kReturns<MakeContiguous>, 0);
}

}  // namespace keyrail::ops
