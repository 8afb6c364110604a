#include <cmath>

#include "keyrail/sdk/format.h"
#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(Pointwise);

using Real = long double;

constexpr uint32_t Kinds(Kind first, Kind last) {
  return (2U << static_cast<int>(last)) - (1U << static_cast<int>(first));
}
constexpr uint32_t kAll = Kinds(Kind::kBool, Kind::kComplex);
constexpr uint32_t kReals = Kinds(Kind::kBool, Kind::kFloat);
constexpr uint32_t kBits = Kinds(Kind::kBool, Kind::kSigned);
constexpr uint32_t kNumbers = Kinds(Kind::kUnsigned, Kind::kComplex);
bool Admits(uint32_t kinds, KrDType dtype) {
  return (kinds & Kinds(KindOf(dtype), KindOf(dtype))) != 0;
}

int64_t Whole(Number x) { return static_cast<int64_t>(x.real()); }
Number Truth(bool truth) { return truth ? 1 : 0; }

const struct {
  const char* op;
  uint32_t kinds;
  Number (*exact)(Number, Number);
} kBinary[] = {
    {"add", kAll, [](Number a, Number b) { return a + b; }},
    {"subtract", kNumbers, [](Number a, Number b) { return a - b; }},
    {"multiply", kAll, [](Number a, Number b) { return a * b; }},
    {"maximum", kReals, [](Number a, Number b) { return a.real() > b.real() ? a : b; }},
    {"minimum", kReals, [](Number a, Number b) { return a.real() < b.real() ? a : b; }},
    {"bitwise_and", kBits, [](Number a, Number b) { return Number(Whole(a) & Whole(b)); }},
    {"bitwise_or", kBits, [](Number a, Number b) { return Number(Whole(a) | Whole(b)); }},
    {"bitwise_xor", kBits, [](Number a, Number b) { return Number(Whole(a) ^ Whole(b)); }},
    {"equal", kAll, [](Number a, Number b) { return Truth(a == b); }},
    {"not_equal", kAll, [](Number a, Number b) { return Truth(a != b); }},
    {"less", kReals, [](Number a, Number b) { return Truth(a.real() < b.real()); }},
    {"less_equal", kReals, [](Number a, Number b) { return Truth(a.real() <= b.real()); }},
    {"greater", kReals, [](Number a, Number b) { return Truth(a.real() > b.real()); }},
    {"greater_equal", kReals, [](Number a, Number b) { return Truth(a.real() >= b.real()); }},
};

Number Sigmoid(Number x) { return 1 / (1 + std::exp(-x.real())); }

const struct {
  const char* op;
  uint32_t kinds;
  Number (*exact)(Number);
} kUnary[] = {
    {"negative", kNumbers, [](Number x) { return -x; }},
    {"abs", kAll, [](Number x) { return Number(std::abs(x)); }},
    {"bitwise_invert", Kinds(Kind::kUnsigned, Kind::kSigned),
     [](Number x) { return Number(~Whole(x)); }},
    {"bitwise_invert", Kinds(Kind::kBool, Kind::kBool),
     [](Number x) { return Truth(Whole(x) == 0); }},
    {"relu", Kinds(Kind::kUnsigned, Kind::kFloat), [](Number x) { return x.real() > 0 ? x : 0; }},
    {"exp", kAll, [](Number x) { return std::exp(x); }},
    {"tanh", kAll, [](Number x) { return std::tanh(x); }},
    {"sqrt", Kinds(Kind::kComplex, Kind::kComplex), [](Number x) { return std::sqrt(x); }},
    {"log", Kinds(Kind::kComplex, Kind::kComplex), [](Number x) { return std::log(x); }},
    {"sqrt", kReals, [](Number x) { return Number(std::sqrt(x.real())); }},
    {"log", kReals, [](Number x) { return Number(std::log(x.real())); }},
    {"erf", kReals, [](Number x) { return Number(std::erf(x.real())); }},
    {"sigmoid", kReals, Sigmoid},
    {"silu", kReals, [](Number x) { return x * Sigmoid(x); }},
    {"gelu", kReals, [](Number x) { return x * std::erfc(-x.real() / std::sqrt(2.0L)) / 2.0L; }},
};

TEST_P(Pointwise, BinaryOpsTakeAnyDTypesAndLayouts) {
  for (const auto& [op, kinds, exact] : kBinary) {
    for (int trial = 0; trial < 3 * kLastArithmeticDType; ++trial) {
      const KrDType left = trial / 3 + 1;
      const KrDType right = trial % 3 == 0 ? AnyDType() : left;
      if (!Admits(kinds, left) || !Admits(kinds, right)) continue;
      if (kinds == kBits && (left == KR_DTYPE_UINT64) != (right == KR_DTYPE_UINT64)) continue;
      const Shape shape = AnyShape(0, 4, 3000);
      Tensor a = Random(left, shape);
      Tensor b = Random(right, Narrowed(shape));
      if (Pick(0, 1) == 0) std::swap(a, b);
      const Array x = Read(a, shape);
      const Array y = Read(b, shape);
      EXPECT_TRUE(
          Matches(Op(op)(a, b),
                  Tabulate(shape, [&](int64_t i) { return exact(x.values[i], y.values[i]); })))
          << op << " of " << FormatValue(Borrow(a)) << " and " << FormatValue(Borrow(b));
    }
  }
}

TEST_P(Pointwise, UnaryOpsTakeAnyDTypeAndLayout) {
  for (const auto& [op, kinds, exact] : kUnary) {
    for (KrDType dtype = 1; dtype <= kLastArithmeticDType; ++dtype) {
      if (!Admits(kinds, dtype)) continue;
      const Tensor x = Random(dtype, AnyShape(0, 3, 600));
      Array expected = Read(x);
      for (Number& value : expected.values) value = exact(value);
      EXPECT_TRUE(Matches(Op(op)(x), expected, 4, 1)) << op << " of " << DTypeName(dtype);
    }
  }
}

TEST_P(Pointwise, DividesAndRaises) {
  for (KrDType dtype = KR_DTYPE_INT8; dtype <= kLastArithmeticDType; ++dtype) {
    const Array x = Tabulate({77}, [](int64_t i) { return i % 5 + 1; });
    const Array y = Tabulate({77}, [](int64_t i) { return i % 4 + 1; });
    const Tensor a = Scattered(dtype, x);
    const Tensor b = Scattered(dtype, y);
    EXPECT_TRUE(Matches(Op("divide")(a, b),
                        Tabulate({77}, [&](int64_t i) { return x.values[i] / y.values[i]; }), 1));
    EXPECT_TRUE(Matches(
        Op("pow")(a, b),
        Tabulate({77}, [&](int64_t i) { return std::pow(x.values[i].real(), y.values[i].real()); }),
        1));
  }
}

TEST_P(Pointwise, GeluHasATanhForm) {
  const Array x = Tabulate({401}, [](int64_t i) { return (i - 200) / 16.0L; });
  const Array expected = Tabulate(x.shape, [&](int64_t i) {
    const Real v = x.values[i].real();
    return v / 2 * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0L)) * (v + 0.044715L * v * v * v)));
  });
  for (const KrDType dtype : {KR_DTYPE_FLOAT16, KR_DTYPE_FLOAT32, KR_DTYPE_FLOAT64}) {
    EXPECT_TRUE(Matches(Op("gelu")(Dense(dtype, x), "tanh"), expected, 2, 1));
  }
}

TEST_P(Pointwise, WhereAndCopyWriteAnyLayout) {
  for (int trial = 0; trial < 90; ++trial) {
    const KrDType dtype = trial % kLastArithmeticDType + 1;
    const Shape shape = AnyShape(0, 4, trial % 10 == 0 ? 100000 : 5000);
    const Tensor condition = Random(KR_DTYPE_BOOL, Narrowed(shape));
    const Tensor yes = Random(dtype, shape);
    const Tensor no = Random(dtype, Narrowed(shape));
    const Array truths = Read(condition, shape);
    const Array choices[] = {Read(no, shape), Read(yes)};
    const Tensor out = Random(dtype, shape);
    Op("where.out")(out, condition, yes, no);
    EXPECT_TRUE(Matches(out, Tabulate(shape, [&](int64_t i) {
                          return choices[Whole(truths.values[i])].values[i];
                        })));

    const Tensor source =
        Random(trial % 2 == 0 ? dtype : Pick(1, KR_DTYPE_FLOAT64), Narrowed(shape));
    Op("copy_")(out, source);
    Array expected = Read(source, shape);
    if (KindOf(dtype) == Kind::kUnsigned && IsInexact(DTypeOf(source.get()))) {
      for (Number& value : expected.values) value = std::max(value.real(), 0.0L);
    }
    EXPECT_TRUE(Matches(out, expected)) << "from " << FormatValue(Borrow(source));
  }
}

TEST_P(Pointwise, TransposesEveryItemSize) {
  for (const KrDType dtype :
       {KR_DTYPE_UINT8, KR_DTYPE_INT16, KR_DTYPE_FLOAT32, KR_DTYPE_INT64, KR_DTYPE_COMPLEX128}) {
    const Tensor x =
        Op("transpose")(Dense(dtype, Tabulate({150, 83}, [](int64_t i) { return i; })));
    EXPECT_TRUE(Matches(Op("copy")(x), Read(x)));
  }
}

TEST_P(Pointwise, CopiesSmallSteps) {
  for (const KrDType dtype : {KR_DTYPE_FLOAT32, KR_DTYPE_INT64}) {
    for (const int64_t step : {-1, 2, 3, 4, 5}) {
      const Tensor base =
          Dense(dtype, Tabulate({63 * std::abs(step) + 1}, [](int64_t i) { return i; }));
      const KrValue slice[] = {kr_none(), kr_none(), kr_int(step)};
      const Tensor x = Op("slice")(base, Borrow({kr_slice(slice)}));
      EXPECT_TRUE(Matches(Op("copy")(x), Read(x, {64})));
    }
  }
}

TEST_P(Pointwise, UpdatesALargeViewInPlace) {
  const Tensor x = Random(KR_DTYPE_FLOAT16, {300, 301});
  const Tensor row = Random(KR_DTYPE_INT8, {301});
  Array expected = Read(x);
  const Array rows = Read(row, expected.shape);
  for (int64_t i = 0; i < x->numel; ++i)
    expected.values[i] = expected.values[i] * 2.0L + rows.values[i];
  Op("add_")(x, x);
  Op("add_")(x, row);
  EXPECT_TRUE(Matches(x, expected));
}

TEST_P(Pointwise, IntegersWrap) {
  const Tensor x = Dense(KR_DTYPE_INT64, {{2}, {INT64_MIN, INT64_MAX}});
  EXPECT_TRUE(Matches(Op("add")(x, 1), {{2}, {INT64_MIN + 1, INT64_MIN}}));
  EXPECT_TRUE(Matches(Op("multiply")(x, x), {{2}, {0, 1}}));
  EXPECT_TRUE(Matches(Op("negative")(x), {{2}, {INT64_MIN, -INT64_MAX}}));
  EXPECT_TRUE(Matches(Op("abs")(x), Read(x)));
  EXPECT_TRUE(Matches(Op("pow")(Dense(KR_DTYPE_INT8, {{1}, {-3}}), 5), {{1}, {13}}));
}

TEST_P(Pointwise, NanPropagates) {
  for (KrDType dtype = KR_DTYPE_FLOAT16; dtype <= KR_DTYPE_FLOAT64; ++dtype) {
    const Tensor a = Dense(dtype, {{3}, {NAN, 1, -INFINITY}});
    const Tensor b = Dense(dtype, {{3}, {1, NAN, -INFINITY}});
    for (const char* op : {"maximum", "minimum"})
      EXPECT_TRUE(Matches(Op(op)(a, b), {{3}, {NAN, NAN, -INFINITY}}));
    EXPECT_TRUE(Matches(Op("not_equal")(a, b), {{3}, {1, 1, 0}}));
    EXPECT_TRUE(Matches(Op("greater_equal")(a, b), {{3}, {0, 0, 1}}));
    EXPECT_TRUE(Matches(Op("relu")(a), {{3}, {NAN, 1, 0}}));
    EXPECT_TRUE(Matches(Op("isnan")(a), {{3}, {1, 0, 0}}));
  }
}

TEST_P(Pointwise, ComparesIntegersExactly) {
  const Tensor a = Dense(KR_DTYPE_INT64, {{3}, {INT64_MAX, -1, INT64_MAX}});
  const Tensor b = Dense(KR_DTYPE_UINT64, {{3}, {0x1p63L, UINT64_MAX, INT64_MAX}});
  EXPECT_TRUE(Matches(Op("equal")(a, b), {{3}, {0, 0, 1}}));
  EXPECT_TRUE(Matches(Op("less")(a, b), {{3}, {1, 1, 0}}));
  EXPECT_TRUE(Matches(Op("less_equal")(b, a), {{3}, {0, 0, 1}}));
  EXPECT_TRUE(Matches(Op("less")(a, kr_uint(uint64_t{1} << 63)), {{3}, {1, 1, 1}}));
  EXPECT_TRUE(Matches(Op("not_equal")(b, -1), {{3}, {1, 1, 1}}));
  EXPECT_TRUE(Matches(Op("less")(Dense(KR_DTYPE_INT8, {{1}, {127}}), 256), {{1}, {1}}));
}

TEST_P(Pointwise, RoundsANumberToTheTensorsDTypeFirst) {
  EXPECT_TRUE(Matches(Op("equal")(Dense(KR_DTYPE_FLOAT16, {{1}, {0.1L}}), 0.1), {{1}, {1}}));
}

TEST_P(Pointwise, RefusesANegativeIntegerExponentBeforeWriting) {
  const Array twos = {{3}, {2, 2, 2}};
  const Tensor x = Dense(KR_DTYPE_INT32, twos);
  const Tensor exponents = Dense(KR_DTYPE_INT8, {{3}, {3, 1, -7}});
  EXPECT_TRUE(Fails(KR_ERROR_VALUE, "-7", [&] { Op("pow_")(x, exponents); }));
  EXPECT_TRUE(Matches(x, twos));
}

TEST_P(Pointwise, ACastSaturatesOneLargeFloatAmongSmallOnes) {
  for (const long double large : {0x1p31L, -0x1.8p31L, 0x1p33L + 1024}) {
    const Array x = Tabulate({2500}, [&](int64_t i) { return i == 1500 ? large : i - 1200.5L; });
    const Array expected = Tabulate({2500}, [&](int64_t i) {
      return std::clamp<int64_t>(static_cast<int64_t>(x.values[i].real()), INT32_MIN, INT32_MAX);
    });
    EXPECT_TRUE(
        Matches(Op("astype")(Dense(KR_DTYPE_FLOAT32, x), kr_dtype(KR_DTYPE_INT32)), expected));
  }
}

}  // namespace
}  // namespace keyrail::cpu
