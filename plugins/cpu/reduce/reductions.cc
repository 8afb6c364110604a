// Kernels of the reductions.
#include <cmath>

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/map.h"
#include "plugins/cpu/reduce/product.h"
#include "plugins/cpu/reduce/reduce.h"
#include "plugins/cpu/reduce/running.h"
#include "plugins/cpu/reduce/spread.h"

namespace keyrail::cpu {
namespace {

// `axis` is a list, one axis, or none for all.
Reduction Describe(Fold fold, KrDType dtype, const KrValue* args, const KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  uint64_t axes = 0;
  if (out->numel == 1) {
    axes = kAllAxes;
  } else if (args[1].tag == KR_INT) {
    axes = uint64_t{1} << AxisOf(args[1], in);
  } else {
    for (const KrValue& axis : ItemsOf(args[1])) axes |= uint64_t{1} << AxisOf(axis, in);
  }
  return {fold, in, axes, dtype, false, DataOf<std::byte>(out), DTypeOf(out)};
}

// For reductions that cast their elements to the result's dtype, and have a value for none.
void ReduceOr(const KrValue& if_empty, Fold fold, bool average, const KrValue* args,
              KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (args[0].as.tensor->numel == 0) return CopyTensor(out, if_empty);
  Reduction reduction = Describe(fold, DTypeOf(out), args, results);
  reduction.average = average;
  Reduce(reduction);
}

void Sum(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(kr_int(0), Fold::kSum, /*average=*/false, args, results);
}
void Mean(KrCall&, const KrValue* args, KrValue* results) {
  constexpr double kNans[] = {NAN, NAN};
  ReduceOr(kr_complex(kNans), Fold::kSum, /*average=*/true, args, results);
}
void All(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(kr_int(1), Fold::kMin, /*average=*/false, args, results);
}
void Any(KrCall&, const KrValue* args, KrValue* results) {
  ReduceOr(kr_int(0), Fold::kMax, /*average=*/false, args, results);
}

void CountNonzero(KrCall&, const KrValue* args, KrValue* results) {
  if (args[0].as.tensor->numel == 0) return CopyTensor(results[0].as.tensor, kr_int(0));
  Reduce(Describe(Fold::kSum, KR_DTYPE_BOOL, args, results));
}

template <typename T>
void MultiplyInto(Partials earlier, Partials later, int64_t count) {
  auto* into = static_cast<T*>(earlier.values);
  for (int64_t i = 0; i < count; ++i) {
    RunningProduct<T> product(into[i]);
    product.Take(static_cast<const T*>(later.values)[i]);
    into[i] = product.value();
  }
}

template <typename T>
constexpr FoldLoops kProductLoops = {.rows =
                                         [](const Matrix& in, int64_t /*first*/, Partials out) {
                                           for (int64_t row = 0; row < in.rows; ++row) {
                                             const T* run = in.At<T>(row);
                                             RunningProduct<T> product(run[0]);
                                             for (int64_t i = 1; i < in.cols; ++i)
                                               product.Take(run[i]);
                                             static_cast<T*>(out.values)[row] = product.value();
                                           }
                                         },
                                     .columns =
                                         [](const Matrix& in, int64_t /*first*/, Partials out) {
                                           std::copy_n(in.At<T>(0), in.cols,
                                                       static_cast<T*>(out.values));
                                           for (int64_t row = 1; row < in.rows; ++row)
                                             MultiplyInto<T>(out, {in.At(row), nullptr}, in.cols);
                                         },
                                     .merge = MultiplyInto<T>};

void Prod(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  if (args[0].as.tensor->numel == 0) return CopyTensor(out, kr_int(1));
  Reduction reduction = Describe(Fold::kSum, DTypeOf(out), args, results);
  reduction.loops = ProductLoops(DTypeOf(out));
  Reduce(reduction);
}

template <bool kRoot>
void Spread(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* out = results[0].as.tensor;
  if (KindOf(DTypeOf(in)) == Kind::kComplex) {
    Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", DTypeName(DTypeOf(in)));
  }
  const int64_t count = in->numel / out->numel;
  const double freedom = static_cast<double>(count) - args[2].as.f;
  if (!(freedom > 0)) return CopyTensor(out, kr_float(NAN));
  if (count == 0) return CopyTensor(out, kr_float(0));

  const KrDType dtype = ComputeDType(DTypeOf(out));
  Scratch scratch;
  const Matrix target = Matrix::Dense(DataOf<void>(out), DTypeOf(out), 1, out->numel);
  const Matrix wide = StageOutput(target, dtype, scratch);
  Reduction reduction = Describe(Fold::kSum, dtype, args, results);
  reduction.out = wide.data;
  reduction.out_dtype = dtype;
  FindSpread(wide, count, freedom, kRoot, [&](Reduction::Terms terms) {
    reduction.terms = terms;
    reduction.average = terms != Reduction::Terms::kSquaredDeviations;
    Reduce(reduction);
  });
  FinishOutput(target, wide);
}

template <Fold kFold>
void Extreme(KrCall&, const KrValue* args, KrValue* results) {
  Reduce(Describe(kFold, DTypeOf(args[0].as.tensor), args, results));
}

}  // namespace

const FoldLoops* ProductLoops(KrDType dtype) {
  return VisitAccumulator(dtype, []<typename T>(KrDType) { return &kProductLoops<T>; });
}

void RegisterReductions(const Registrar& registrar) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    registrar.DeviceKernel(op, kDevice, num_args, kernel, KR_KERNEL_RAW_OPERANDS);
  };
  add("sum", 4, kKernel<Sum>);
  add("prod", 4, kKernel<Prod>);
  add("var", 5, kKernel<Spread<false>>);
  add("std", 5, kKernel<Spread<true>>);
  add("count_nonzero", 3, kKernel<CountNonzero>);
  add("mean", 4, kKernel<Mean>);
  add("all", 3, kKernel<All>);
  add("any", 3, kKernel<Any>);
  add("max", 3, kKernel<Extreme<Fold::kMax>>);
  add("min", 3, kKernel<Extreme<Fold::kMin>>);
  add("argmax", 3, kKernel<Extreme<Fold::kArgMax>>);
  add("argmin", 3, kKernel<Extreme<Fold::kArgMin>>);
}

}  // namespace keyrail::cpu
