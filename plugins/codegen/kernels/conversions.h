// Conversions between numbers, with the CPU's rounding.

// As `astype` does: floats truncate and saturate, with NaN as 0; integers wrap.
template <typename To, typename From>
To Convert(From from) {
  if constexpr (is_same_v<To, From>) {
    return from;
  } else if constexpr (is_complex_v<From> && is_same_v<To, bool>) {
    return from.real != 0 || from.imag != 0;
  } else if constexpr (is_complex_v<From> && is_complex_v<To>) {
    return To(PartOf<To>(from.real), PartOf<To>(from.imag));
  } else if constexpr (is_complex_v<From>) {
    return Convert<To, PartOf<From>>(from.real);
  } else if constexpr (is_same_v<To, bool>) {
    return from != 0;
  } else if constexpr (is_integral_v<To> && is_floating_point_v<From>) {
    if (from >= From(Largest())) return Largest();
    if (from > From(Lowest())) return To(from);
    return from < 0 ? Lowest() : To(0);
  } else {
    return To(PartOf<To>(from));
  }
}

// A float from which one rounding gives the nearest number of a narrower type.
template <typename T>
float RoundToOdd(T value) {
  if constexpr (is_complex_v<T>) {
    return RoundToOdd<PartOf<T>>(value.real);
  } else if constexpr (is_same_v<T, float> || sizeof(T) <= 2) {
    return value;
  } else if constexpr (is_same_v<T, double>) {
    const float nearest = float(value);
    if (double(nearest) == value || isnan(value)) return nearest;
    const uint32_t bits = BitCast<uint32_t, float>(nearest);
    return BitCast<float, uint32_t>((bits - (fabs(double(nearest)) > fabs(value))) | 1);
  } else {
    uint64_t size = IsNegative(value) ? 0 - uint64_t(value) : uint64_t(value);
    float scale = IsNegative(value) ? -1 : 1;
    for (; size >> 24 != 0; scale *= 2) size = size >> 1 | (size & 1);
    return float(size) * scale;
  }
}

// For float16 and the float8 types. One with no infinity has numbers in its last exponent too, and
// overflows to its one NaN.
template <int kExponentBits>
constexpr int kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
template <int kExponentBits, int kFractionBits, bool kHasInfinity>
constexpr int kOverflowBits =
    (1 << (kExponentBits + kFractionBits)) - (kHasInfinity ? 1 << kFractionBits : 1);

// The float whose last place is the format's smallest subnormal number.
template <int kExponentBits, int kFractionBits>
constexpr int kGridBits = kRebias<kExponentBits> + ((24 - kFractionBits) << 23);

template <int kExponentBits, int kFractionBits, bool kHasInfinity>
float FromSmallFloat(uint32_t bits) {
  constexpr int kSign = 1 << (kExponentBits + kFractionBits);
  constexpr int kOverflow = kOverflowBits<kExponentBits, kFractionBits, kHasInfinity>;
  constexpr int kGrid = kGridBits<kExponentBits, kFractionBits>;
  const uint32_t size = bits & (kSign - 1);
  const float subnormal = BitCast<float, uint32_t>(kGrid + size) - BitCast<float, uint32_t>(kGrid);
  uint32_t wide = (size << (23 - kFractionBits)) + kRebias<kExponentBits>;
  if (size >> kFractionBits == 0) wide = BitCast<uint32_t, float>(subnormal);
  if (size >= kOverflow) wide = kHasInfinity != 0 && size == kOverflow ? 0x7F800000 : 0x7FC00000;
  return BitCast<float, uint32_t>(wide | (bits & kSign) << (31 - kExponentBits - kFractionBits));
}

template <int kExponentBits, int kFractionBits, bool kHasInfinity>
uint32_t ToSmallFloat(float value) {
  constexpr int kDropped = 23 - kFractionBits;
  constexpr int kOverflow = kOverflowBits<kExponentBits, kFractionBits, kHasInfinity>;
  constexpr int kGrid = kGridBits<kExponentBits, kFractionBits>;
  const uint32_t wide = BitCast<uint32_t, float>(value);
  const uint32_t size = wide & 0x7FFFFFFF;
  // The addition makes the hardware round to a whole number of the smallest steps.
  const float on_grid = BitCast<float, uint32_t>(size) + BitCast<float, uint32_t>(kGrid);
  const uint32_t below_half = (1 << (kDropped - 1)) - 1;
  uint32_t bits = (size - kRebias<kExponentBits> + below_half + (size >> kDropped & 1)) >> kDropped;
  if (bits > kOverflow) bits = kOverflow;
  if (size < kRebias<kExponentBits> + (1 << 23)) bits = BitCast<uint32_t, float>(on_grid) - kGrid;
  if (size > 0x7F800000) bits = kOverflow | 1 << (kFractionBits - 1);
  return bits | wide >> 31 << (kExponentBits + kFractionBits);
}

float FromHalf(uint16_t bits) {
  if constexpr (defined(KR_FROM_HALF)) {
    return KR_FROM_HALF(bits);
  } else {
    return FromSmallFloat<5, 10, true>(bits);
  }
}

uint16_t ToHalf(float value) {
  if constexpr (defined(KR_TO_HALF)) {
    return KR_TO_HALF(value);
  } else {
    return ToSmallFloat<5, 10, true>(value);
  }
}

float FromBFloat16(uint16_t bits) { return BitCast<float, uint32_t>(uint32_t(bits) << 16); }

uint16_t ToBFloat16(float value) {
  const uint32_t wide = BitCast<uint32_t, float>(value);
  return (value != value ? wide | 0x400000 : wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
}
