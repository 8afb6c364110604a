// exp, tanh, erf and erfc of a float, with no branch and no call. A CPU's compiler vectorizes the
// loops that use these, and not those that use its own library's. The polynomials interpolate at
// Chebyshev's nodes.

float ExpOfFloat(float x) {
  float inside = x < -104.0F ? -104.0F : x;
  inside = inside > 89.0F ? 89.0F : inside;
  // The addition rounds to a whole number, and leaves that in the last bits.
  const float shifted = inside * 1.442695F + 0x1.8p23F;
  const float whole = shifted - 0x1.8p23F;
  const float r = inside - whole * 0.693359375F + whole * 2.1219444e-4F;
  float p = MultiplyAdd<float>(0.0013926777F, r, 0.008363255F);
  p = MultiplyAdd<float>(p, r, 0.04166655F);
  p = MultiplyAdd<float>(p, r, 0.16666576F);
  p = MultiplyAdd<float>(p, r, 0.5F);
  p = MultiplyAdd<float>(p, r * r, r) + 1.0F;
  // The power of two comes as two factors, since it may be too large or too small for one.
  const uint32_t biased = BitCast<uint32_t, float>(shifted) - 0x4B400000 + 254;
  const uint32_t first = biased >> 1;
  return p * BitCast<float, uint32_t>(first << 23) *
         BitCast<float, uint32_t>((biased - first) << 23);
}

float WithoutSign(float x) {
  return BitCast<float, uint32_t>(BitCast<uint32_t, float>(x) & 0x7FFFFFFF);
}

float WithSignOf(float size, float x) {
  return BitCast<float, uint32_t>(BitCast<uint32_t, float>(size) |
                                  (BitCast<uint32_t, float>(x) & 0x80000000));
}

// erfc of a number that is not negative.
float GaussianTail(float size) {
  const float x = size > 10.1F ? 10.1F : size;
  // The polynomial is (1 + 2x) exp(x^2) erfc(x) - 1, which varies little.
  const float t = (x - 2.0F) / (x + 2.0F);
  float p = MultiplyAdd<float>(2.1667787e-05F, t, -0.00037305907F);
  p = MultiplyAdd<float>(p, t, -0.0012513748F);
  p = MultiplyAdd<float>(p, t, 0.0012824425F);
  p = MultiplyAdd<float>(p, t, 0.008639491F);
  p = MultiplyAdd<float>(p, t, -0.008047966F);
  p = MultiplyAdd<float>(p, t, -0.054205723F);
  p = MultiplyAdd<float>(p, t, 0.16405365F);
  p = MultiplyAdd<float>(p, t, -0.1660313F);
  p = MultiplyAdd<float>(p, t, -0.092763916F);
  p = MultiplyAdd<float>(p, t, 0.2769784F);
  // The exponential would magnify what the square loses in rounding.
  const float square = x * x;
  const float high = BitCast<float, uint32_t>(BitCast<uint32_t, float>(x) & 0xFFFFF000);
  const float lost = high * high - square + (x - high) * (x + high);
  const float factor = (p - MultiplyAdd<float>(p, lost, lost) + 1.0F) / (x + x + 1.0F);
  return factor * ExpOfFloat(-square);
}

template <typename T>
  requires(is_same_v<T, float> && kThreads == 1)
T exp(T x) {
  return ExpOfFloat(x);
}

template <typename T>
  requires(is_same_v<T, float> && kThreads == 1)
T erfc(T x) {
  const float tail = GaussianTail(WithoutSign(x));
  return x < 0 ? 2.0F - tail : (x == 0 ? 1.0F : tail);
}

template <typename T>
  requires(is_same_v<T, float> && kThreads == 1)
T erf(T x) {
  const float size = WithoutSign(x);
  const float square = x * x;
  float p = MultiplyAdd<float>(7.875875e-05F, square, -0.00080168643F);
  p = MultiplyAdd<float>(p, square, 0.0051890872F);
  p = MultiplyAdd<float>(p, square, -0.026854211F);
  p = MultiplyAdd<float>(p, square, 0.11283594F);
  p = MultiplyAdd<float>(p, square, -0.37612626F);
  p = MultiplyAdd<float>(p, square, 0.12837917F);
  const float if_small = MultiplyAdd<float>(p, size, size);
  const float if_large = 1.0F - GaussianTail(size);
  return WithSignOf(size < 1.0F ? if_small : if_large, x);
}

template <typename T>
  requires(is_same_v<T, float> && kThreads == 1)
T tanh(T x) {
  const float size = WithoutSign(x);
  const float square = x * x;
  float p = MultiplyAdd<float>(0.0022695016F, square, -0.008323187F);
  p = MultiplyAdd<float>(p, square, 0.021762503F);
  p = MultiplyAdd<float>(p, square, -0.05395846F);
  p = MultiplyAdd<float>(p, square, 0.133333F);
  p = MultiplyAdd<float>(p, square, -0.33333334F);
  const float if_small = MultiplyAdd<float>(p * square, size, size);
  const float if_large = 1.0F - 2.0F / (ExpOfFloat(size + size) + 1.0F);
  return WithSignOf(square < 0.4F ? if_small : if_large, x);
}
