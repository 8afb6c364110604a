#include "plugins/codegen/special/special.h"

#include "plugins/codegen/kernels/special_interface.h"
#include "plugins/codegen/pointwise/map.h"

namespace keyrail::codegen {
namespace {

constexpr std::string_view kSpecialCompute = R"(template <typename T, int kFunction>
void Compute(const Bits* in, Bits* out, const int64_t* settings, const int64_t* numbers,
             Fault fault) {
  out[0] = ComputeSpecial<T, kFunction>(in, settings);
})";

// In the order of BesselKind, and of libs/special/families.h.
constexpr std::string_view kBesselNames[] = {"j0",  "j1",  "y0", "y1", "i0",  "i1",
                                             "i0e", "i1e", "k0", "k1", "k0e", "k1e"};
constexpr std::string_view kFamilyNames[] = {"chebyshev_t", "chebyshev_u", "chebyshev_v",
                                             "chebyshev_w", "hermite_h",   "hermite_he",
                                             "laguerre",    "legendre"};

int64_t PlaceOfName(std::span<const std::string_view> names, const KrValue& name) {
  const auto found = std::ranges::find(names, StringOf(name));
  if (found == names.end()) Fail(KR_ERROR_DECLINED, "no kernel is generated for ", StringOf(name));
  return found - names.begin();
}

template <SpecialFunction kFunction, int kArity>
void Special(KrCall& call, const KrValue* args, KrValue* results) {
  const Queue queue(call);
  const KrTensor* operands[] = {results[0].as.tensor, args[0].as.tensor,
                                args[kArity - 1].as.tensor};
  const KrTensor* out = operands[0];
  int64_t variant = 0;
  if (kFunction == kBesselFunction) variant = PlaceOfName(kBesselNames, args[kArity]);
  if (kFunction == kPolynomialFunction) variant = PlaceOfName(kFamilyNames, args[kArity]);
  if (kFunction == kIncompleteGammaFunction) variant = args[kArity].as.i;
  const int64_t settings[] = {DTypeOf(out), variant};
  Map<3> map;
  for (const KrTensor* operand : operands) map.AddOperand(operand, operand->itemsize);
  for (int i = 0; i < RankOf(out); ++i) {
    strided::Axis<3> axis = {out->dl.shape[i], {}};
    for (int k = 0; k < 3; ++k) axis.strides[k] = strided::ByteStride(operands[k], i);
    map.AddAxis(axis);
  }
  const Type type = {kFunction == kCommonDivisorFunction ? KR_DTYPE_INT64 : KR_DTYPE_FLOAT64};
  // The arithmetic takes so much longer than reading that specializing would gain nothing.
  map.Run(queue, /*results=*/1, {type, kFunction, settings, {}, nullptr, kSpecialCompute},
          /*work=*/0);
}

}  // namespace

void AddSpecial(const Operators& operators) {
  const auto add = [&](const char* op, int num_args, KrKernel kernel) {
    operators.Add(op, num_args, kernel, KR_KERNEL_STRIDED_RESULTS);
  };
  add("bessel", 2, kKernel<Special<kBesselFunction, 1>>);
  add("airy_ai", 1, kKernel<Special<kAiryFunction, 1>>);
  add("zeta", 2, kKernel<Special<kZetaFunction, 2>>);
  add("gammainc", 3, kKernel<Special<kIncompleteGammaFunction, 2>>);
  add("orthogonal_polynomial", 3, kKernel<Special<kPolynomialFunction, 2>>);
  add("gcd", 2, kKernel<Special<kCommonDivisorFunction, 2>>);
}

}  // namespace keyrail::codegen
