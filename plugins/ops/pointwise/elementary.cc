// Elementary functions. Integers become the smallest float that holds them.

#include <numbers>

#include "plugins/ops/pointwise/pointwise.h"

namespace keyrail::ops {
namespace {

template <int kBase>
Tensor LogToBase(const KrValue* args) {
  return InFloatingPoint(args[0], [](const Tensor& x) {
    return OnParts("log"_op(x),
                   [](const Tensor& part) { return "divide"_op(part, std::log(kBase)); });
  });
}

Tensor LogAddExp(const KrValue* args) {
  const KrDType dtype = ToInexact(ResultType({args, 2}));
  const auto [x1, x2] = BothAs(dtype, args);
  const Tensor a = CastTo(x1.get(), Widened(dtype));
  // Equal infinities have no difference.
  const Tensor gap =
      "where"_op("equal"_op(a, x2), 0.0, "negative"_op("abs"_op("subtract"_op(a, x2))));
  return CastTo("add"_op("maximum"_op(a, x2), "log1p"_op("exp"_op(gap))).get(), dtype);
}

}  // namespace

void DefineElementary(const Registrar& registrar) {
  const PointwiseDefiner define{registrar};
  constexpr KrKernel kOfAny = kPointwise<1, kAnyKind, Typing::kInexact>;
  constexpr KrKernel kOfTwoReals = kPointwise<2, kReals, Typing::kInexact>;

  define(Unary("sqrt"), "The principal square root.", kOfAny);
  define(Binary("hypot"), "sqrt(x1^2 + x2^2), without overflow on the way.", kOfTwoReals);
  define(Unary("exp"), "e to the power x.", kOfAny);
  define(Unary("expm1"), "exp(x) - 1, accurate near 0.", kOfAny);
  define(Unary("log"), "The natural logarithm.", kOfAny);
  define(Unary("log1p"), "log(1 + x), accurate near 0.", kOfAny);
  define(Unary("log2"), "The logarithm to base 2.", kOfAny, kReturns<LogToBase<2>>,
         {KeepsGradient()});
  define(Unary("log10"), "The logarithm to base 10.", kOfAny, kReturns<LogToBase<10>>,
         {KeepsGradient()});
  define(Binary("logaddexp"), "log(exp(x1) + exp(x2)), without overflow on the way.", kOfTwoReals,
         kReturns<LogAddExp>);
  define(Unary("erf"), "The error function.", kPointwise<1, kReals, Typing::kInexact>);

  define(Unary("sin"), "The sine.", kOfAny);
  define(Unary("cos"), "The cosine.", kOfAny);
  define(Unary("tan"), "The tangent.", kOfAny);
  define(Unary("asin"), "The inverse sine.", kOfAny);
  define(Unary("acos"), "The inverse cosine.", kOfAny);
  define(Unary("atan"), "The inverse tangent.", kOfAny);
  define(Binary("atan2"), "The angle of the point (x2, x1), from -pi to pi.", kOfTwoReals);

  define(Unary("sinh"), "The hyperbolic sine.", kOfAny);
  define(Unary("cosh"), "The hyperbolic cosine.", kOfAny);
  define(Unary("tanh"), "The hyperbolic tangent.", kOfAny);
  define(Unary("asinh"), "The inverse hyperbolic sine.", kOfAny);
  define(Unary("acosh"), "The inverse hyperbolic cosine.", kOfAny);
  define(Unary("atanh"), "The inverse hyperbolic tangent.", kOfAny);
}

}  // namespace keyrail::ops
