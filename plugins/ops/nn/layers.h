// What the files of layers share.
#pragma once

#include <limits>

#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/promotion.h"
#include "plugins/ops/common/shapes.h"

namespace keyrail::ops {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The dtype in which a layer gives its result, from its first `count` arguments.
inline KrDType LayerType(const KrValue* args, size_t count) {
  const KrDType dtype = ResultType({args, count});
  CheckKind(dtype, kReals);
  return ToInexact(dtype);
}

inline Tensor SumAlong(const Tensor& x, const KrValue& axis) {
  return "sum"_op(x, kr_list(&axis, 1), kr_none(), true);
}

inline Tensor MaxAlong(const Tensor& x, const KrValue& axis) {
  return "max"_op(x, kr_list(&axis, 1), true);
}

inline bool IsEmptyAlong(const Tensor& x, int64_t axis) {
  return !Require(ShapeOf(x.get())[NormalizeAxis(axis, RankOf(x.get()))] != 0);
}

// Fails unless the argument at `index` is none or has the shape that the first argument needs.
inline void CheckParameter(const KrCall& call, const KrValue* args, int index, Sizes needed) {
  const KrTensor* given = TensorOf(args[index]);
  if (given != nullptr && !Require(Equal(ShapeOf(given), needed))) {
    Fail(KR_ERROR_VALUE, "the ", call.op->schema->args[index].name, " has shape ", ShapeOf(given),
         ", and an input of shape ", ShapeOf(args[0].as.tensor), " needs ", needed);
  }
}

inline void CheckGroupsOfChannels(Sizes shape, int64_t groups) {
  if (shape.size() < 2 || groups <= 0 || !Require(shape[1] % groups == 0)) {
    Fail(KR_ERROR_VALUE, "cannot split axis 1 of shape ", shape, " into ", groups, " equal groups");
  }
}

// That of rms_norm.
inline double DefaultEpsilon(KrDType dtype) {
  return dtype == KR_DTYPE_FLOAT64 ? 0x1p-52 : 0x1p-23;
}

inline Tensor Reshaped(const Tensor& x, Sizes shape) {
  return "reshape"_op(x, static_cast<KrValue>(SizeList(shape)));
}

// A vector in `dtype`, shaped so that it broadcasts along the axis that has `later` axes after it.
inline Tensor PerChannel(const KrValue& vector, KrDType dtype, int later) {
  SizeVector shape(ShapeOf(vector.as.tensor));
  shape.Append(SizeVector::Filled(later, 1));
  return Reshaped(CastTo(vector.as.tensor, dtype), shape);
}

}  // namespace keyrail::ops
