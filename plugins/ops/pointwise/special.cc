// Rare pointwise functions that are no rows of the table: they do not fuse, and they have no
// derivatives. The PyTorch backend builds the rest of theirs on them.

#include <algorithm>
#include <array>
#include <string_view>

#include "keyrail/sdk/format.h"
#include "plugins/ops/pointwise/pointwise.h"

namespace keyrail::ops {
namespace {

constexpr std::array kBesselKinds = {"j0",  "j1",  "y0", "y1", "i0",  "i1",
                                     "i0e", "i1e", "k0", "k1", "k0e", "k1e"};
constexpr std::array kPolynomialFamilies = {"chebyshev_t", "chebyshev_u", "chebyshev_v",
                                            "chebyshev_w", "hermite_h",   "hermite_he",
                                            "laguerre",    "legendre"};

// For an operator whose operands are followed by the name of a function.
template <int kArity, const auto& kNames>
void NamedFunctionRule(KrCall& call, const KrValue* args, KrValue* results) {
  const std::string_view given = StringOf(args[kArity]);
  if (std::ranges::find(kNames, given) == kNames.end()) {
    std::string names;
    for (const char* name : kNames) names += Concat(names.empty() ? "" : ", ", name);
    Fail(KR_ERROR_VALUE, "expected one of ", names, ", not ", FormatValue(args[kArity]));
  }
  PointwiseRule<kArity, kReals, Typing::kInexact>(call, args, results);
}

}  // namespace

void DefineSpecial(const Registrar& registrar) {
  const auto define = [&](const char* schema, KrKernel rule, const char* doc) {
    Define(
        registrar,
        {.schema = schema, .doc = doc, .tags = KR_OP_POINTWISE | KR_OP_HOST_SCALARS, .rule = rule});
  };
  define(R"(bessel(Tensor x, str kind="j0") -> Tensor)",
         kKernel<NamedFunctionRule<1, kBesselKinds>>,
         "A Bessel function of order 0 or 1, by SciPy's name: `j0`, `j1`, `y0`, `y1`, the modified "
         "`i0`, `i1`, `k0` and `k1`, or those four scaled, as `i0e`, `i1e`, `k0e` and `k1e`. The "
         "`y` and `k` functions are infinite at 0, and NaN below it.");
  define("airy_ai(Tensor x) -> Tensor", kKernel<PointwiseRule<1, kReals, Typing::kInexact>>,
         "Airy's function Ai. It is 0 at both infinities.");
  define("zeta(Operand x1, Operand x2) -> Tensor",
         kKernel<PointwiseRule<2, kReals, Typing::kInexact>>,
         "Hurwitz's zeta function, the sum of `(x2 + k) ** -x1` for `k` from 0 up. It is NaN if "
         "`x1 < 1`, and infinite if `x1` is 1 or a base is 0. Other negative `x2` need a whole "
         "`x1`, or give NaN.");
  define("gammainc(Operand x1, Operand x2, bool upper=False) -> Tensor",
         kKernel<PointwiseRule<2, kReals, Typing::kInexact>>,
         "The regularized incomplete gamma function: the share of a gamma distribution of shape "
         "`x1` that lies below `x2`, or with `upper` above it. It is NaN if either is negative, or "
         "if both are 0 or both infinite.");
  define(R"(orthogonal_polynomial(Operand x1, Operand x2, str family="legendre") -> Tensor)",
         kKernel<NamedFunctionRule<2, kPolynomialFamilies>>,
         "The polynomial of degree `trunc(x2)` at `x1`, or 0 for a negative degree. The families "
         "are `chebyshev_t`, `chebyshev_u`, `chebyshev_v`, `chebyshev_w`, `hermite_h`, "
         "`hermite_he`, `laguerre` and `legendre`. An overflow is infinite, but may be NaN above "
         "degree 32,768. Hermite's are NaN above degree 512.");
  define("gcd(Operand x1, Operand x2) -> Tensor",
         kKernel<PointwiseRule<2, kIntegers, Typing::kSame>>,
         "The greatest common divisor of the magnitudes of two integers. That of 0 and 0 is 0.");
}

}  // namespace keyrail::ops
