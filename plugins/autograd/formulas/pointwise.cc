// Elementwise operators. Where one has a corner, the gradient there is PyTorch's.
#include <cmath>
#include <numbers>

#include "plugins/autograd/formulas/calls.h"

namespace keyrail::autograd {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

Tensor Square(const Tensor& x) { return x * x; }
Tensor IsZero(const Tensor& x) { return Apply("equal"_op, x, 0.0); }

// 1 - x * x, without its cancellation near 1.
Tensor OneLessSquare(const Tensor& x) { return (1 - x) * (x + 1); }

// The masks are applied to the operands too, so that no infinity reaches a second derivative.
Tensor Power(const Step& s) {
  if (s.wrt() == 1) {
    const Tensor base = s.x(0);
    const Tensor flat = IsZero(base) & Apply("greater_equal"_op, s.x(1), 0.0);
    return s.g * s.result() * "log"_op(Where(flat, 1, base));
  }
  if (const KrValue& given = s.arg(1); given.tag == KR_INT || given.tag == KR_FLOAT) {
    const double exponent = given.tag == KR_INT ? static_cast<double>(given.as.i) : given.as.f;
    if (exponent == 0 || std::isinf(exponent)) return Zeros(s);
    return s.g * ((exponent == 2 ? s.x() : Apply("pow"_op, s.x(), exponent - 1)) * exponent);
  }
  const Tensor exponent = s.x(1);
  const Tensor base = Where(IsZero(exponent) & IsZero(s.x()), 1, s.x());
  return s.g * (exponent * Apply("pow"_op, base, exponent - 1));
}

// A tie splits the gradient.
template <const Op& kLoses>
Tensor ExtremeOfTwo(const Step& s) {
  const Tensor own = s.x(s.wrt());
  const Tensor other = s.x(1 - s.wrt());
  return Where(Apply(kLoses, own, other), 0.0,
               Where(Apply("equal"_op, own, other), s.g * 0.5, s.g));
}

// The gradient goes to x on the bounds too, and to the upper bound if they cross.
Tensor Clip(const Step& s) {
  const auto bound = [&](int i, double absent) {
    return s.arg(i).tag == KR_NONE ? Filled(s, {}, absent) : s.x(i);
  };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Tensor x = s.x();
  const Tensor low = bound(1, -kInfinity);
  const Tensor high = bound(2, kInfinity);
  if (s.wrt() == 0)
    return Where(Apply("greater_equal"_op, x, low) & Apply("less_equal"_op, x, high), s.g, 0.0);
  if (s.wrt() == 1)
    return Where(Apply("less"_op, x, low) & Apply("less_equal"_op, low, high), s.g, 0.0);
  return Where(Apply("greater"_op, x, high) | Apply("greater"_op, low, high), s.g, 0.0);
}

Tensor Select(const Step& s) {
  if (s.wrt() == 0) return nullptr;
  return s.wrt() == 1 ? "where"_op(s.arg(0), s.g, 0.0) : "where"_op(s.arg(0), 0.0, s.g);
}

Tensor Hypotenuse(const Step& s) {
  return s.g * (s.x(s.wrt()) / Where(IsZero(s.result()), 1, s.result()));
}

Tensor Angle(const Step& s) {
  const Tensor radius = Apply("hypot"_op, s.x(0), s.x(1));
  const Tensor safe = Where(IsZero(radius), 1, radius);
  const Tensor other = Where("isinf"_op(radius), 0.0, s.x(1 - s.wrt()));
  const Tensor slope = s.g * (other / safe) / safe;
  return s.wrt() == 0 ? slope : -slope;
}

Tensor LogAddExp(const Step& s) {
  const Tensor own = s.x(s.wrt());
  const Tensor other = s.x(1 - s.wrt());
  const Tensor gap = own - other;
  // Equal infinities share the gradient.
  return s.g * "sigmoid"_op(Where(Apply("equal"_op, own, other) & Apply("not_equal"_op, gap, gap),
                                  0.0, gap));
}

Tensor Gelu(const Step& s) {
  const Tensor x = Widened(s.x());
  const Tensor square = Square(x);
  if (StringOf(s.arg(1)) == "none") {
    const Tensor density = "exp"_op(square * -0.5) * (inv_sqrtpi / sqrt2);
    return s.g * (("erf"_op(x * (sqrt2 / 2)) + 1) * 0.5 + x * density);
  }
  constexpr double kScale = 2 * sqrt2 * inv_sqrtpi;
  constexpr double kCubic = kScale * 0.044715;
  const Tensor gate = "sigmoid"_op(x * (square * kCubic + kScale));
  return s.g * (gate + gate * (1 - gate) * x * (square * (3 * kCubic) + kScale));
}

Tensor Silu(const Step& s) {
  const Tensor x = s.x();
  const Tensor gate = "sigmoid"_op(x);
  return s.g * gate * (x * (1 - gate) + 1);
}

// By reflection and recurrence, up to where a series in the Bernoulli numbers has all the digits.
Tensor Trigamma(const Tensor& x) {
  constexpr int kSteps = 8;
  const Tensor reflects = Apply("less"_op, x, 0.0);
  const Tensor z = Where(reflects, 1 - x, x);
  const Tensor inverse = "reciprocal"_op(z + kSteps);
  const Tensor square = Square(inverse);
  Tensor sum = square * (7. / 6);
  for (const double bernoulli : {-691. / 2730, 5. / 66, -1. / 30, 1. / 42, -1. / 30, 1. / 6}) {
    sum = (sum + bernoulli) * square;
  }
  sum = (sum + inverse * 0.5 + 1) * inverse;
  for (int k = kSteps - 1; k >= 0; --k) sum = sum + "reciprocal"_op(Square(z + k));
  const Tensor angle = Where(reflects, x - "round"_op(x), 0.5) * std::numbers::pi;
  return Where(reflects, "reciprocal"_op(Square("sin"_op(angle) / std::numbers::pi)) - sum, sum);
}

void AddElementary(Formulas& f) {
  f["sqrt"] = {[](const Step& s) { return s.g / (s.result() * 2); }, {kResults}};
  f["exp"] = {[](const Step& s) { return s.g * s.result(); }, {kResults}};
  f["expm1"] = {[](const Step& s) { return s.g * "exp"_op(s.x()); }, {kFirst}};
  f["log"] = {[](const Step& s) { return s.g / s.x(); }, {kFirst}};
  f["log1p"] = {[](const Step& s) { return s.g / (s.x() + 1); }, {kFirst}};
  f["log2"] = {[](const Step& s) { return s.g / (s.x() * std::numbers::ln2); }, {kFirst}};
  f["log10"] = {[](const Step& s) { return s.g / (s.x() * std::numbers::ln10); }, {kFirst}};
  f["sin"] = {[](const Step& s) { return s.g * "cos"_op(s.x()); }, {kFirst}};
  f["cos"] = {[](const Step& s) { return -(s.g * "sin"_op(s.x())); }, {kFirst}};
  f["tan"] = {[](const Step& s) { return s.g * (Square(s.result()) + 1); }, {kResults}};
  f["asin"] = {[](const Step& s) { return s.g / "sqrt"_op(OneLessSquare(s.x())); }, {kFirst}};
  f["acos"] = {[](const Step& s) { return -s.g / "sqrt"_op(OneLessSquare(s.x())); }, {kFirst}};
  f["atan"] = {[](const Step& s) { return s.g / (Square(s.x()) + 1); }, {kFirst}};
  f["sinh"] = {[](const Step& s) { return s.g * "cosh"_op(s.x()); }, {kFirst}};
  f["cosh"] = {[](const Step& s) { return s.g * "sinh"_op(s.x()); }, {kFirst}};
  f["tanh"] = {[](const Step& s) { return s.g * (1 - Square(s.result())); }, {kResults}};
  f["asinh"] = {[](const Step& s) { return s.g / Apply("hypot"_op, s.x(), 1); }, {kFirst}};
  f["acosh"] = {[](const Step& s) { return s.g / "sqrt"_op(s.x() - 1) / "sqrt"_op(s.x() + 1); },
                {kFirst}};
  f["atanh"] = {[](const Step& s) { return s.g / OneLessSquare(s.x()); }, {kFirst}};
  f["erf"] = {[](const Step& s) { return s.g * ("exp"_op(-Square(s.x())) * (2 * inv_sqrtpi)); },
              {kFirst}};
  f["erfinv"] = {[](const Step& s) {
                   return s.g * ("exp"_op(Square(Widened(s.result()))) / (2 * inv_sqrtpi));
                 },
                 {kResults}};
  f["lgamma"] = {[](const Step& s) { return s.g * "digamma"_op(s.x()); }, {kFirst}};
  f["digamma"] = {[](const Step& s) { return s.g * Trigamma(Widened(s.x())); }, {kFirst}};
  f["atan2"] = {Angle, {kBoth, kBoth}};
  f["hypot"] = {Hypotenuse, {kFirst | kResults, kSecond | kResults}};
  f["logaddexp"] = {LogAddExp, {kBoth, kBoth}};
  f["pow"] = {Power, {kBoth, kBoth | kResults}};
}

}  // namespace

void AddPointwise(Formulas& f) {
  for (const char* op : {"add", "positive", "conj"}) f[op] = {Unchanged};
  for (const char* op : {"floor", "ceil", "trunc", "round", "sign", "floor_divide"})
    f[op] = {Zeros};
  f["negative"] = {[](const Step& s) { return -s.g; }};
  f["subtract"] = {[](const Step& s) { return s.wrt() == 0 ? s.g : -s.g; }};
  f["multiply"] = {[](const Step& s) { return s.g * s.arg(1 - s.wrt()); }, {kSecond, kFirst}};
  f["divide"] = {[](const Step& s) {
                   const Tensor share = s.g / s.arg(1);
                   return s.wrt() == 0 ? share : -(share * Apply("divide"_op, s.arg(0), s.x(1)));
                 },
                 {kSecond, kBoth}};
  f["remainder"] = {[](const Step& s) {
                      return s.wrt() == 0 ? s.g : -(s.g * Apply("floor_divide"_op, s.x(0), s.x(1)));
                    },
                    {0, kBoth}};
  f["reciprocal"] = {[](const Step& s) { return -(s.g * Square(s.result())); }, {kResults}};
  f["square"] = {[](const Step& s) { return s.g * (s.x() * 2); }, {kFirst}};
  f["abs"] = {[](const Step& s) { return s.g * "sign"_op(s.x()); }, {kFirst}};
  f["copysign"] = {[](const Step& s) {
                     return s.wrt() == 0 ? s.g * ("sign"_op(s.x()) * "sign"_op(s.result()))
                                         : Zeros(s);
                   },
                   {kFirst | kResults}};
  f["nextafter"] = {[](const Step& s) { return s.wrt() == 0 ? s.g : Zeros(s); }};
  f["maximum"] = {ExtremeOfTwo<"less"_op>, {kBoth, kBoth}};
  f["minimum"] = {ExtremeOfTwo<"greater"_op>, {kBoth, kBoth}};
  f["clip"] = {Clip, {kBoth | kThird, kBoth | kThird, kBoth | kThird}};
  f["where"] = {Select, {0, kFirst, kFirst}};

  f["relu"] = {
      [](const Step& s) { return Where(Apply("less_equal"_op, s.result(), 0.0), 0.0, s.g); },
      {kResults}};
  f["sigmoid"] = {[](const Step& s) { return s.g * s.result() * (1 - s.result()); }, {kResults}};
  f["silu"] = {Silu, {kFirst}};
  f["gelu"] = {Gelu, {kFirst}};
  AddElementary(f);
}

}  // namespace keyrail::autograd
