// The table of pointwise operators. A row is all it takes to define an operator, with its in-place
// and out= forms, its Python function, a CPU loop that fuses, and generated kernels:
//
//   KEYRAIL_ROW(Enumerator, "name", operands, kinds, typing, cost, "Python names", "doc", formula)
//
// The kinds of dtype that it accepts are kAnyKind, kReals, kNumbers (no bools) or kBits (bools and
// integers). operators.h explains the typing and the cost, formulas.h how to write the formula, and
// plugins/ops/common/definition.h the Python names. A row with no doc is no operator, but a variant
// that another row's kernels may choose.
//
// Define KEYRAIL_ROW and include this file, which has no guard, to make something of each row.
// clang-format off

// Arithmetic.
KEYRAIL_ROW(Add, "add", 2, kAnyKind, kSame, kCheap, "kr",
  "`x1 + x2`. Integers wrap, and for bools it is `or`.",
  INTEGER(Wrapping(x) + Wrapping(y)) FLOAT(x + y)
  COMPLEX(T(x.real() + y.real(), x.imag() + y.imag())))
KEYRAIL_ROW(Subtract, "subtract", 2, kNumbers, kSame, kCheap, "kr",
  "`x1 - x2`. Integers wrap.",
  INTEGER(Wrapping(x) - Wrapping(y)) FLOAT(x - y)
  COMPLEX(T(x.real() - y.real(), x.imag() - y.imag())))
KEYRAIL_ROW(Multiply, "multiply", 2, kAnyKind, kSame, kCheap, "kr",
  "`x1 * x2`. Integers wrap, and for bools it is `and`.",
  INTEGER(Wrapping(x) * Wrapping(y)) FLOAT(x * y) COMPLEX(ComplexMultiply(x, y)))
KEYRAIL_ROW(Divide, "divide", 2, kAnyKind, kQuotient, kCheap, "kr kr.true_divide",
  "`x1 / x2`. Integers give float64.", FLOAT(x / y) COMPLEX(ComplexDivide(x, y)))
KEYRAIL_ROW(FloorDivide, "floor_divide", 2, kReals, kNumeric, kCostly, "kr",
  "`x1 // x2`. An integer divided by zero is 0. If either is infinite, the result is `x1 / x2`.",
  REAL(scalar::FloorDivide(x, y)))
KEYRAIL_ROW(Remainder, "remainder", 2, kReals, kNumeric, kCostly, "kr kr.mod",
  "`x1 % x2`, which has the sign of `x2`. An integer modulo zero is 0.",
  REAL(scalar::Remainder(x, y)))
KEYRAIL_ROW(Pow, "pow", 2, kAnyKind, kNumeric, kCostly, "kr Tensor kr.power",
  "`x1 ** x2`. An integer to a negative power is an error.",
  INTEGER(IntegerPower(x, y)) FLOAT(pow(x, y)) COMPLEX(ComplexPower(x, y)))
KEYRAIL_ROW(Positive, "positive", 1, kNumbers, kSame, kCheap, "kr",
  "`+x`, which is a copy.", ANY(x))
KEYRAIL_ROW(Negative, "negative", 1, kNumbers, kSame, kCheap, "kr",
  "`-x`.", INTEGER(0 - Wrapping(x)) FLOAT(-x) COMPLEX(T(-x.real(), -x.imag())))
KEYRAIL_ROW(Square, "square", 1, kAnyKind, kNumeric, kCheap, "kr Tensor",
  "`x * x`.", ANY(Multiply::Of(x, x)))
KEYRAIL_ROW(Reciprocal, "reciprocal", 1, kAnyKind, kQuotient, kCheap, "kr torch",
  "`1 / x`. Integers give float64.", INEXACT(Divide::Of(T(1), x)))

// Comparisons and choices.
KEYRAIL_ROW(Equal, "equal", 2, kAnyKind, kPredicate, kCheap, "kr", "`x1 == x2`.",
  REAL(x == y) COMPLEX(x.real() == y.real() && x.imag() == y.imag()))
KEYRAIL_ROW(NotEqual, "not_equal", 2, kAnyKind, kPredicate, kCheap, "kr",
  "`x1 != x2`.", ANY(!Equal::Of(x, y)))
KEYRAIL_ROW(Less, "less", 2, kReals, kPredicate, kCheap, "kr", "`x1 < x2`.", REAL(x < y))
KEYRAIL_ROW(LessEqual, "less_equal", 2, kReals, kPredicate, kCheap, "kr",
  "`x1 <= x2`.", REAL(x <= y))
KEYRAIL_ROW(Greater, "greater", 2, kReals, kPredicate, kCheap, "kr", "`x1 > x2`.", REAL(x > y))
KEYRAIL_ROW(GreaterEqual, "greater_equal", 2, kReals, kPredicate, kCheap, "kr",
  "`x1 >= x2`.", REAL(x >= y))
KEYRAIL_ROW(Maximum, "maximum", 2, kReals, kSame, kCheap, "kr torch",
  "The larger of `x1` and `x2`, or NaN if either is.",
  INTEGER(x > y ? x : y) FLOAT(x > y || isnan(x) ? x : y))
KEYRAIL_ROW(Minimum, "minimum", 2, kReals, kSame, kCheap, "kr torch",
  "The smaller of `x1` and `x2`, or NaN if either is.",
  INTEGER(x < y ? x : y) FLOAT(x < y || isnan(x) ? x : y))
KEYRAIL_ROW(Clip, "clip", 3, kReals, kSame, kCheap, "kr Tensor",
  "`minimum(maximum(x, min), max)`. A bound may be None. NaN propagates.",
  REAL(Minimum::Of(Maximum::Of(x, y), z)))
KEYRAIL_ROW(Where, "where", 3, kAnyKind, kSame, kCheap, nullptr,
  "`x1` where `condition` is true, and `x2` elsewhere.", ANY(Equal::Of(x, T(0)) ? z : y))

// Bits and truths.
KEYRAIL_ROW(BitwiseAnd, "bitwise_and", 2, kBits, kSame, kCheap, "kr", "`x1 & x2`.", INTEGER(x & y))
KEYRAIL_ROW(BitwiseOr, "bitwise_or", 2, kBits, kSame, kCheap, "kr", "`x1 | x2`.", INTEGER(x | y))
KEYRAIL_ROW(BitwiseXor, "bitwise_xor", 2, kBits, kSame, kCheap, "kr", "`x1 ^ x2`.", INTEGER(x ^ y))
KEYRAIL_ROW(BitwiseInvert, "bitwise_invert", 1, kBits, kSame, kCheap, "kr kr.invert",
  "`~x`.", INTEGER(~x))
KEYRAIL_ROW(ShiftLeft, "bitwise_left_shift", 2, kBits, kNumeric, kCheap, "kr kr.left_shift",
  "`x1 << x2`. A count that is negative or too large shifts every bit out.",
  INTEGER(ShiftsOut(y) ? T(0) : T(Wrapping(x) << y)))
KEYRAIL_ROW(ShiftRight, "bitwise_right_shift", 2, kBits, kNumeric, kCheap, "kr kr.right_shift",
  "`x1 >> x2`. A count that is negative or too large shifts every bit out.",
  INTEGER(ShiftsOut(y) ? T(IsNegative(x) ? -1 : 0) : T(x >> y)))
KEYRAIL_ROW(LogicalAnd, "logical_and", 2, kAnyKind, kLogical, kCheap, "kr",
  "Whether both `x1` and `x2` are nonzero.", INTEGER((x != 0) & (y != 0)))
KEYRAIL_ROW(LogicalOr, "logical_or", 2, kAnyKind, kLogical, kCheap, "kr",
  "Whether `x1` or `x2` is nonzero.", INTEGER((x | y) != 0))
KEYRAIL_ROW(LogicalXor, "logical_xor", 2, kAnyKind, kLogical, kCheap, "kr",
  "Whether just one of `x1` and `x2` is nonzero.", INTEGER((x != 0) != (y != 0)))
KEYRAIL_ROW(LogicalNot, "logical_not", 1, kAnyKind, kLogical, kCheap, "kr",
  "Whether `x` is zero.", INTEGER(x == 0))

// Rounding, signs and classes of numbers.
KEYRAIL_ROW(Floor, "floor", 1, kReals, kSame, kCheap, "kr torch",
  "`x` rounded down, in the same dtype.", INTEGER(x) FLOAT(floor(x)))
KEYRAIL_ROW(Ceil, "ceil", 1, kReals, kSame, kCheap, "kr torch",
  "`x` rounded up, in the same dtype.", INTEGER(x) FLOAT(ceil(x)))
KEYRAIL_ROW(Trunc, "trunc", 1, kReals, kSame, kCheap, "kr torch",
  "`x` rounded toward zero, in the same dtype.", INTEGER(x) FLOAT(trunc(x)))
KEYRAIL_ROW(Round, "round", 1, kAnyKind, kSame, kCheap, "kr Tensor torch",
  "`x` rounded to so many decimals, with ties to even, in the same dtype.",
  INTEGER(x) FLOAT(rint(x)) COMPLEX(T(rint(x.real()), rint(x.imag()))))
KEYRAIL_ROW(NextAfter, "nextafter", 2, kReals, kInexact, kCostly, "kr",
  "The float next to `x1` in the direction of `x2`.", FLOAT(NextFloat(x, y)))
KEYRAIL_ROW(Abs, "abs", 1, kAnyKind, kMagnitude, kCheap, "kr Tensor kr.absolute",
  "The magnitude of `x`. For a complex `x` the result is real.",
  INTEGER(IsNegative(x) ? T(Negative::Of(x)) : x) FLOAT(fabs(x)) COMPLEX(abs(x)))
KEYRAIL_ROW(Sign, "sign", 1, kNumbers, kSame, kCheap, "kr",
  "`x / abs(x)`, or 0 where `x` is 0.",
  INTEGER(IsNegative(x) ? T(-1) : T(x != 0)) FLOAT(isnan(x) ? x : T((x > 0) - (x < 0)))
  COMPLEX(ComplexSign(x)))
KEYRAIL_ROW(SignBit, "signbit", 1, kReals, kPredicate, kCheap, "kr",
  "Whether the sign bit of `x` is set, as it is in -0.0.",
  INTEGER(IsNegative(x)) FLOAT(signbit(x) != 0))
KEYRAIL_ROW(CopySign, "copysign", 2, kReals, kInexact, kCheap, "kr",
  "The magnitude of `x1` with the sign bit of `x2`.", FLOAT(copysign(x, y)))
KEYRAIL_ROW(Conj, "conj", 1, kAnyKind, kSame, kCheap, "kr Tensor kr.conjugate",
  "The complex conjugate of `x`.", REAL(x) COMPLEX(T(x.real(), -x.imag())))
KEYRAIL_ROW(IsNan, "isnan", 1, kAnyKind, kPredicate, kCheap, "kr",
  "Whether `x`, or either of its parts, is NaN.",
  INTEGER(false) FLOAT(isnan(x) != 0) COMPLEX(isnan(x.real()) || isnan(x.imag())))
KEYRAIL_ROW(IsInf, "isinf", 1, kAnyKind, kPredicate, kCheap, "kr",
  "Whether `x`, or either of its parts, is infinite.",
  INTEGER(false) FLOAT(isinf(x) != 0) COMPLEX(isinf(x.real()) || isinf(x.imag())))
KEYRAIL_ROW(IsFinite, "isfinite", 1, kAnyKind, kPredicate, kCheap, "kr",
  "Whether `x` is neither infinite nor NaN.",
  INTEGER(true) FLOAT(isfinite(x) != 0) COMPLEX(isfinite(x.real()) && isfinite(x.imag())))

// Roots, exponentials and logarithms.
KEYRAIL_ROW(Sqrt, "sqrt", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "The principal square root of `x`.", INEXACT(sqrt(x)))
KEYRAIL_ROW(Hypot, "hypot", 2, kReals, kInexact, kCostly, "kr torch",
  "`sqrt(x1**2 + x2**2)`, without overflow on the way.", FLOAT(hypot(x, y)))
KEYRAIL_ROW(Exp, "exp", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "e to the power `x`.", INEXACT(exp(x)))
KEYRAIL_ROW(Expm1, "expm1", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "`exp(x) - 1`, accurate near 0.", FLOAT(expm1(x)) COMPLEX(ComplexExpm1(x)))
KEYRAIL_ROW(Log, "log", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "The natural logarithm of `x`.", INEXACT(log(x)))
KEYRAIL_ROW(Log1p, "log1p", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "`log(1 + x)`, accurate near 0.", FLOAT(log1p(x)) COMPLEX(ComplexLog1p(x)))
KEYRAIL_ROW(Log2, "log2", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "The logarithm of `x` to base 2.",
  FLOAT(log2(x)) COMPLEX(ComplexOverReal(log(x), PartOf<T>(numbers::ln2))))
KEYRAIL_ROW(Log10, "log10", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "The logarithm of `x` to base 10.",
  FLOAT(log10(x)) COMPLEX(ComplexOverReal(log(x), PartOf<T>(numbers::ln10))))
KEYRAIL_ROW(LogAddExp, "logaddexp", 2, kReals, kInexact, kCostly, "kr torch",
  "`log(exp(x1) + exp(x2))`, without overflow on the way.",
  FLOAT(Maximum::Of(x, y) + log1p(x == y ? T(1) : exp(-fabs(x - y)))))

// Circular and hyperbolic functions.
KEYRAIL_ROW(Sin, "sin", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "The sine of `x`, which is in radians.", INEXACT(sin(x)))
KEYRAIL_ROW(Cos, "cos", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "The cosine of `x`, which is in radians.", INEXACT(cos(x)))
KEYRAIL_ROW(Tan, "tan", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "The tangent of `x`, which is in radians.", FLOAT(tan(x)) COMPLEX(ComplexTan(x)))
KEYRAIL_ROW(Asin, "asin", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arcsin",
  "The inverse sine of `x`, from -pi/2 to pi/2.", INEXACT(asin(x)))
KEYRAIL_ROW(Acos, "acos", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arccos",
  "The inverse cosine of `x`, from 0 to pi.", INEXACT(acos(x)))
KEYRAIL_ROW(Atan, "atan", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arctan",
  "The inverse tangent of `x`, from -pi/2 to pi/2.", INEXACT(atan(x)))
KEYRAIL_ROW(Atan2, "atan2", 2, kReals, kInexact, kCostly, "kr torch kr.arctan2",
  "The angle of the point `(x2, x1)`, from -pi to pi.", FLOAT(atan2(x, y)))
KEYRAIL_ROW(Sinh, "sinh", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "The hyperbolic sine of `x`.", INEXACT(sinh(x)))
KEYRAIL_ROW(Cosh, "cosh", 1, kAnyKind, kInexact, kCostly, "kr torch",
  "The hyperbolic cosine of `x`.", INEXACT(cosh(x)))
KEYRAIL_ROW(Tanh, "tanh", 1, kAnyKind, kInexact, kCostly, "kr Tensor torch",
  "The hyperbolic tangent of `x`.", FLOAT(tanh(x)) COMPLEX(ComplexTanh(x)))
KEYRAIL_ROW(Asinh, "asinh", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arcsinh",
  "The inverse hyperbolic sine of `x`.", INEXACT(asinh(x)))
KEYRAIL_ROW(Acosh, "acosh", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arccosh",
  "The inverse hyperbolic cosine of `x`.", FLOAT(acosh(x)) COMPLEX(ComplexAcosh(x)))
KEYRAIL_ROW(Atanh, "atanh", 1, kAnyKind, kInexact, kCostly, "kr torch kr.arctanh",
  "The inverse hyperbolic tangent of `x`.", INEXACT(atanh(x)))

// Activations.
KEYRAIL_ROW(Relu, "relu", 1, kReals, kSame, kCheap, "nn Tensor torch",
  "`maximum(x, 0)`.", INTEGER(IsNegative(x) ? T(0) : x) FLOAT(x < 0 ? 0 : x))
KEYRAIL_ROW(Sigmoid, "sigmoid", 1, kReals, kInexact, kCostly, "nn Tensor torch",
  "`1 / (1 + exp(-x))`.", FLOAT(Logistic(x)))
KEYRAIL_ROW(Silu, "silu", 1, kReals, kInexact, kCostly, "nn torch",
  "`x * sigmoid(x)`.", FLOAT(x * Logistic(x)))
KEYRAIL_ROW(Gelu, "gelu", 1, kReals, kInexact, kCostly, "nn",
  "`x` times the normal distribution function of `x`, or its approximation by `tanh`.",
  FLOAT(x * (erfc(x * T(-numbers::sqrt2 / 2)) / 2)))
KEYRAIL_ROW(GeluTanh, "gelu_tanh", 1, kReals, kInexact, kCostly, nullptr,
  nullptr, FLOAT(GeluByTanh(x)))

// Special functions.
KEYRAIL_ROW(Erf, "erf", 1, kReals, kInexact, kCostly, "nn torch",
  "The error function of `x`.", FLOAT(erf(x)))
KEYRAIL_ROW(Erfinv, "erfinv", 1, kReals, kInexact, kCostly, "nn torch",
  "The inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them.", FLOAT(InverseErf(x)))
KEYRAIL_ROW(Lgamma, "lgamma", 1, kReals, kInexact, kCostly, "nn torch",
  "`log(abs(gamma(x)))`. It is infinite at 0 and the negative integers.", FLOAT(LogGamma(x)))
KEYRAIL_ROW(Digamma, "digamma", 1, kReals, kInexact, kCostly, "nn torch",
  "The derivative of `lgamma`. It is NaN at the negative integers.", FLOAT(T(LogGammaSlope(x))))

#undef KEYRAIL_ROW
