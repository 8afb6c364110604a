// The functions of complex numbers that the CPU takes from C's library. Each computes in double,
// and has the special values of C's annex G.

using WideComplex = Complex<double>;

constexpr double kExpOverflows = 709;
constexpr double kSquareOverflows = 1e150;

WideComplex SwappedParts(WideComplex z) { return WideComplex(z.imag, z.real); }

// scale * e^a * (x, y), even where e^a alone would overflow.
WideComplex TimesExp(double a, double x, double y, double scale) {
  const double factor = exp(a > kExpOverflows ? a / 2 : a);
  const double rest = a > kExpOverflows ? factor * scale : scale;
  return WideComplex(factor * x * rest, factor * y * rest);
}

WideComplex ExpOfParts(double a, double b) {
  if (b == 0) return WideComplex(exp(a), b);
  if (isinf(a) && !isfinite(b)) return a < 0 ? WideComplex(0, 0) : WideComplex(a, NAN);
  return TimesExp(a, cos(b), sin(b), 1);
}

double LogOfLength(double a, double b) {
  const double large = fmax(fabs(a), fabs(b));
  const double small = fmin(fabs(a), fabs(b));
  if (large > 0.5 && large < 2 && !isnan(a + b)) {
    return log1p(fma(small, small, (large - 1) * (large + 1))) / 2;
  }
  const int shift = large > 1e300 ? -1 : (large < 1e-300 ? 54 : 0);
  const double scale = shift < 0 ? 0.5 : (shift > 0 ? 0x1p54 : 1);
  return log(hypot(a * scale, b * scale)) - shift * ln2;
}

WideComplex LogOfParts(double a, double b) { return WideComplex(LogOfLength(a, b), atan2(b, a)); }

WideComplex SqrtOfParts(double a, double b) {
  if (isinf(b)) return WideComplex(INFINITY, b);
  if (a == 0 && b == 0) return WideComplex(0, b);
  const double large = fmax(fabs(a), fabs(b));
  const double root = large > 1e300 ? 0.5 : (large < 1e-300 ? 0x1p54 : 1);
  const double x = a * root * root;
  const double longer = sqrt((fabs(x) + hypot(x, b * root * root)) / 2) / root;
  const double shorter = fabs(b) / (2 * longer);
  return a >= 0 ? WideComplex(longer, copysign(shorter, b))
                : WideComplex(shorter, copysign(longer, b));
}

WideComplex CoshOfParts(double a, double b) {
  const double sign = copysign(1.0, a);
  if (b == 0) return WideComplex(cosh(a), sign * b);
  if (!isfinite(b) && a == 0) return WideComplex(NAN, 0);
  if (!isfinite(b) && isinf(a)) return WideComplex(INFINITY, NAN);
  if (fabs(a) > 22) return TimesExp(fabs(a), cos(b), sign * sin(b), 0.5);
  return WideComplex(cosh(a) * cos(b), sinh(a) * sin(b));
}

WideComplex SinhOfParts(double a, double b) {
  const double sign = copysign(1.0, a);
  if (b == 0) return WideComplex(sinh(a), b);
  if (!isfinite(b) && (a == 0 || isinf(a))) return WideComplex(a, NAN);
  if (fabs(a) > 22) return TimesExp(fabs(a), sign * cos(b), sin(b), 0.5);
  return WideComplex(sinh(a) * cos(b), cosh(a) * sin(b));
}

// This and the inverse functions follow Kahan, "Branch cuts for complex elementary functions".
WideComplex TanhOfParts(double a, double b) {
  if (b == 0) return WideComplex(tanh(a), b);
  if (fabs(a) > 22 && isfinite(b)) {
    return WideComplex(copysign(1.0, a), 4 * sin(b) * cos(b) * exp(-2 * fabs(a)));
  }
  const double tangent = tan(b);
  const double secant_squared = 1 + tangent * tangent;
  const double sine = sinh(a);
  const double divisor = 1 + secant_squared * sine * sine;
  return WideComplex(secant_squared * cosh(a) * sine / divisor, tangent / divisor);
}

bool IsFar(double a, double b) { return fabs(a) > kSquareOverflows || fabs(b) > kSquareOverflows; }

WideComplex AsinOfParts(double a, double b) {
  if (IsFar(a, b)) {
    return WideComplex(atan2(a, fabs(b)), copysign(LogOfLength(a, b) + ln2, b));
  }
  if (a == 0) return WideComplex(a, asinh(b));
  const WideComplex u = SqrtOfParts(1 - a, -b);
  const WideComplex v = SqrtOfParts(1 + a, b);
  return WideComplex(atan2(a, u.real * v.real - u.imag * v.imag),
                     asinh(u.real * v.imag - u.imag * v.real));
}

WideComplex AcosOfParts(double a, double b) {
  const double imag = -AsinOfParts(a, b).imag;
  if (IsFar(a, b)) return WideComplex(atan2(fabs(b), a), imag);
  if (a == 0) return WideComplex(pi / 2, imag);
  return WideComplex(2 * atan2(SqrtOfParts(1 - a, -b).real, SqrtOfParts(1 + a, b).real), imag);
}

WideComplex AtanhOfParts(double a, double b) {
  if (IsFar(a, b) && (!isnan(a) || isinf(b))) {
    const double length = hypot(a / 2, b / 2);
    return WideComplex(copysign(isinf(length) ? 0 : a / 4 / length / length, a),
                       isnan(b) ? b : copysign(pi / 2, b));
  }
  if (a == 0) return WideComplex(a, atan(b));
  const double x = fabs(a);
  const double real = x == 1 && fabs(b) < 1 / kSquareOverflows
                          ? (ln2 - log(fabs(b))) / 2
                          : log1p(4 * x / ((1 - x) * (1 - x) + b * b)) / 4;
  return WideComplex(copysign(real, a), atan2(2 * b, (1 - x) * (1 + x) - b * b) / 2);
}

WideComplex SinOfParts(double a, double b) { return SwappedParts(SinhOfParts(b, a)); }
WideComplex CosOfParts(double a, double b) { return CoshOfParts(-b, a); }
WideComplex AsinhOfParts(double a, double b) { return SwappedParts(AsinOfParts(b, a)); }
WideComplex AtanOfParts(double a, double b) { return SwappedParts(AtanhOfParts(b, a)); }
WideComplex AcoshOfParts(double a, double b) {
  const WideComplex angle = AcosOfParts(a, b);
  return WideComplex(fabs(angle.imag), copysign(angle.real, b));
}

// The shared scalar math finds these by their standard names.

template <typename C>
  requires(is_complex_v<C>)
C exp(C z) {
  return Convert<C, WideComplex>(ExpOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C log(C z) {
  return Convert<C, WideComplex>(LogOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C sqrt(C z) {
  return Convert<C, WideComplex>(SqrtOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C sin(C z) {
  return Convert<C, WideComplex>(SinOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C cos(C z) {
  return Convert<C, WideComplex>(CosOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C asin(C z) {
  return Convert<C, WideComplex>(AsinOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C acos(C z) {
  return Convert<C, WideComplex>(AcosOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C atan(C z) {
  return Convert<C, WideComplex>(AtanOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C sinh(C z) {
  return Convert<C, WideComplex>(SinhOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C cosh(C z) {
  return Convert<C, WideComplex>(CoshOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C tanh(C z) {
  return Convert<C, WideComplex>(TanhOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C asinh(C z) {
  return Convert<C, WideComplex>(AsinhOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C acosh(C z) {
  return Convert<C, WideComplex>(AcoshOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
C atanh(C z) {
  return Convert<C, WideComplex>(AtanhOfParts(z.real, z.imag));
}

template <typename C>
  requires(is_complex_v<C>)
PartOf<C> abs(C z) {
  return hypot(z.real, z.imag);
}
