// The pointwise operators that are no rows of the table. The arithmetic is that of libs/special.

constexpr double egamma = 0.5772156649015329;
constexpr double inv_sqrtpi = 0.5641895835477563;

double BesselOfKind(int kind, int order, double x) {
  if (kind == kBesselJKind) return BesselJ(order, x);
  if (kind == kBesselYKind) return BesselY(order, x);
  if (kind == kBesselIKind) return BesselI(order, x);
  if (kind == kScaledBesselIKind) return ScaledBesselI(order, x);
  return kind == kBesselKKind ? BesselK(order, x) : ScaledBesselK(order, x);
}

// Unsigned, since the least int64 has no magnitude of its own type.
uint64_t MagnitudeOfInteger(int64_t x, int dtype) {
  return x < 0 && dtype != kUInt64 ? 0 - uint64_t(x) : uint64_t(x);
}

// T is int64_t for kCommonDivisorFunction, and double for the others.
template <typename T, int kFunction>
T EvaluateSpecial(T x, T y, int variant, int dtype) {
  if constexpr (kFunction == kBesselFunction) {
    return BesselOfKind(variant / 2, variant % 2, x);
  } else if constexpr (kFunction == kAiryFunction) {
    return AiryAi(x);
  } else if constexpr (kFunction == kZetaFunction) {
    return Zeta(x, y);
  } else if constexpr (kFunction == kIncompleteGammaFunction) {
    return IncompleteGamma(x, y, variant != 0);
  } else if constexpr (kFunction == kPolynomialFunction) {
    return OrthogonalPolynomial(variant, x, y);
  } else {
    uint64_t a = MagnitudeOfInteger(x, dtype);
    uint64_t b = MagnitudeOfInteger(y, dtype);
    while (b != 0) {
      const uint64_t rest = a % b;
      a = b;
      b = rest;
    }
    return T(a);
  }
}

template <typename T, int kFunction>
Bits ComputeSpecial(const Bits* in, const int64_t* settings) {
  const int dtype = settings[kSpecialDTypeSetting];
  return Encode(EvaluateSpecial<T, kFunction>(Decode(in[0], dtype), Decode(in[1], dtype),
                                              settings[kSpecialVariantSetting], dtype),
                dtype);
}
