// Kernels of the pointwise operators that are no rows of the table. They compute in 64 bits.
#include "libs/special/special.h"

#include <cmath>
#include <numeric>
#include <string_view>

#include "libs/loops/scalar_map.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/pointwise/pointwise.h"

namespace keyrail::cpu {
namespace {

using special::Family;

constexpr int kSpecialCost = 10 * pointwise::kCostly;

template <double (*kFunction)(int, double), int kOrder>
double OfOrder(double x) {
  return kFunction(kOrder, x);
}

template <Family kFamily>
double OfFamily(double x, double degree) {
  return special::OrthogonalPolynomial(kFamily, x, degree);
}

struct NamedLoop {
  std::string_view name;
  MapLoop loop;
};

constexpr NamedLoop kBesselLoops[] = {
    {"j0", kScalarMap<j0>},
    {"j1", kScalarMap<j1>},
    {"y0", kScalarMap<y0>},
    {"y1", kScalarMap<y1>},
    {"i0", kScalarMap<OfOrder<special::BesselI, 0>>},
    {"i1", kScalarMap<OfOrder<special::BesselI, 1>>},
    {"i0e", kScalarMap<OfOrder<special::ScaledBesselI, 0>>},
    {"i1e", kScalarMap<OfOrder<special::ScaledBesselI, 1>>},
    {"k0", kScalarMap<OfOrder<special::BesselK, 0>>},
    {"k1", kScalarMap<OfOrder<special::BesselK, 1>>},
    {"k0e", kScalarMap<OfOrder<special::ScaledBesselK, 0>>},
    {"k1e", kScalarMap<OfOrder<special::ScaledBesselK, 1>>},
};

constexpr NamedLoop kPolynomialLoops[] = {
    {"chebyshev_t", kScalarMap<OfFamily<Family::kChebyshevT>>},
    {"chebyshev_u", kScalarMap<OfFamily<Family::kChebyshevU>>},
    {"chebyshev_v", kScalarMap<OfFamily<Family::kChebyshevV>>},
    {"chebyshev_w", kScalarMap<OfFamily<Family::kChebyshevW>>},
    {"hermite_h", kScalarMap<OfFamily<Family::kHermiteH>>},
    {"hermite_he", kScalarMap<OfFamily<Family::kHermiteHe>>},
    {"laguerre", kScalarMap<OfFamily<Family::kLaguerre>>},
    {"legendre", kScalarMap<OfFamily<Family::kLegendre>>},
};

MapLoop LoopNamed(std::span<const NamedLoop> loops, const KrValue& name) {
  for (const NamedLoop& each : loops) {
    if (each.name == StringOf(name)) return each.loop;
  }
  Fail(KR_ERROR_DECLINED, "cpu has no kernel for ", StringOf(name));
}

void MapOne(MapLoop loop, const KrValue* args, const KrValue* results) {
  RunMap<2>(loop, kSpecialCost,
            {Operand(results[0].as.tensor, KR_DTYPE_FLOAT64),
             Operand(args[0].as.tensor, KR_DTYPE_FLOAT64)});
}

void MapTwo(MapLoop loop, const KrCall& call, const KrValue* args, const KrValue* results,
            KrDType wide = KR_DTYPE_FLOAT64) {
  RunMap<3>(loop, kSpecialCost,
            {Operand(results[0].as.tensor, wide), Operand(args[0], call.promoted_dtype, wide),
             Operand(args[1], call.promoted_dtype, wide)});
}

void Bessel(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  MapOne(LoopNamed(kBesselLoops, args[1]), args, results);
}

void Airy(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  MapOne(kScalarMap<special::AiryAi>, args, results);
}

void Zeta(KrCall& call, const KrValue* args, KrValue* results) {
  MapTwo(kScalarMap<special::Zeta>, call, args, results);
}

void IncompleteGamma(KrCall& call, const KrValue* args, KrValue* results) {
  const bool upper = args[2].as.i != 0;
  MapTwo(upper ? kScalarMap<special::UpperGamma> : kScalarMap<special::LowerGamma>, call, args,
         results);
}

void Polynomial(KrCall& call, const KrValue* args, KrValue* results) {
  MapTwo(LoopNamed(kPolynomialLoops, args[2]), call, args, results);
}

// In unsigned arithmetic, since the least int64 has no magnitude of its own type.
template <typename T>
T CommonDivisor(T a, T b) {
  const auto magnitude = [](T x) {
    return std::cmp_less(x, 0) ? 0 - static_cast<uint64_t>(x) : static_cast<uint64_t>(x);
  };
  return static_cast<T>(std::gcd(magnitude(a), magnitude(b)));
}

void Gcd(KrCall& call, const KrValue* args, KrValue* results) {
  if (call.promoted_dtype == KR_DTYPE_UINT64) {
    return MapTwo(kScalarMap<CommonDivisor<uint64_t>>, call, args, results, KR_DTYPE_UINT64);
  }
  MapTwo(kScalarMap<CommonDivisor<int64_t>>, call, args, results, KR_DTYPE_INT64);
}

}  // namespace

void RegisterSpecial(const Registrar& registrar) {
  constexpr uint32_t kAnyOperands = KR_KERNEL_RAW_OPERANDS | KR_KERNEL_STRIDED_RESULTS;
  registrar.DeviceKernel("bessel", kDevice, 2, kKernel<Bessel>, kAnyOperands);
  registrar.DeviceKernel("airy_ai", kDevice, 1, kKernel<Airy>, kAnyOperands);
  registrar.DeviceKernel("zeta", kDevice, 2, kKernel<Zeta>, kAnyOperands);
  registrar.DeviceKernel("gammainc", kDevice, 3, kKernel<IncompleteGamma>, kAnyOperands);
  registrar.DeviceKernel("orthogonal_polynomial", kDevice, 3, kKernel<Polynomial>, kAnyOperands);
  registrar.DeviceKernel("gcd", kDevice, 2, kKernel<Gcd>, kAnyOperands);
}

}  // namespace keyrail::cpu
