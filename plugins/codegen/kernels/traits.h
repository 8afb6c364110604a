// The parts of C++'s library, and of libs/scalar/traits.h, that kernels use.

template <typename T>
struct Complex {
  T real;
  T imag;
};

// What `Complex<T>(real, imag)` becomes.
template <typename T>
Complex<T> MakeComplex(T real, T imag) {
  const Complex<T> z = {real, imag};
  return z;
}

template <typename T>
constexpr bool is_floating_point_v = is_same_v<T, float> || is_same_v<T, double>;
template <typename T>
constexpr bool is_complex_v = is_same_v<T, Complex<float>> || is_same_v<T, Complex<double>>;
template <typename T>
constexpr bool is_integral_v = !is_floating_point_v<T> && !is_complex_v<T>;
template <typename T>
constexpr bool is_signed_v =
    is_floating_point_v<T> || is_same_v<T, int> || is_same_v<T, int8_t> || is_same_v<T, int16_t> ||
    is_same_v<T, int32_t> || is_same_v<T, int64_t>;

// A real type is its own part.
template <typename T>
using PartOf = conditional_t<is_same_v<T, Complex<float>>, float,
                             conditional_t<is_same_v<T, Complex<double>>, double, T>>;
template <typename T>
using UnsignedOf = conditional_t<sizeof(T) <= 4, uint32_t, uint64_t>;
using WidestFloat = conditional_t<kHasFloat64, double, float>;

constexpr double pi = 3.141592653589793;
constexpr double ln2 = 0.6931471805599453;
constexpr double ln10 = 2.302585092994046;
constexpr double sqrt2 = 1.4142135623730951;

template <typename To, typename From>
To BitCast(From from) {
  union {
    From from;
    To to;
  } both;
  both.from = from;
  return both.to;
}

template <typename T>
T Epsilon() {
  if constexpr (sizeof(T) == 4) {
    return 0x1p-23F;
  } else {
    return 0x1p-52;
  }
}

template <typename T>
T SmallestNormal() {
  if constexpr (sizeof(T) == 4) {
    return 0x1p-126F;
  } else {
    return 0x1p-1022;
  }
}

template <typename T>
T Largest() {
  if constexpr (is_integral_v<T>) {
    return T(~uint64_t(0) >> (64 - 8 * sizeof(T) + is_signed_v<T>));
  } else if constexpr (sizeof(T) == 4) {
    return 0x1.fffffep127F;
  } else {
    return 0x1.fffffffffffffp1023;
  }
}

template <typename T>
T Lowest() {
  if constexpr (is_integral_v<T>) {
    return T(~Largest());
  } else {
    return -Largest();
  }
}

template <typename C>
C LibraryProduct(C a, C b) {
  return ComplexMultiply(a, b);
}

int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }
int64_t Greater(int64_t a, int64_t b) { return a > b ? a : b; }
