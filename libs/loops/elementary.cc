// Pointwise loops for elementary functions and activations.
#include <numbers>

#define HWY_TARGET_INCLUDE "libs/loops/elementary.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/map-inl.h"
#include "libs/loops/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

KEYRAIL_VECTOR_OP(Sqrt, (D, V x), hn::Sqrt(x));
KEYRAIL_VECTOR_OP(Square, (D, V x), hn::Mul(x, x));
KEYRAIL_VECTOR_OP(Cube, (D, V x), hn::Mul(hn::Mul(x, x), x));

KEYRAIL_VECTOR_OP(Reciprocal, (D d, V x), hn::Div(hn::Set(d, 1), x));
// Unlike a square root, it is 0 for -0 and infinity for -infinity.
KEYRAIL_VECTOR_OP(PowerOfAHalf, (D d, V x),
                  hn::Abs(hn::IfThenElse(hn::IsInf(x), hn::Inf(d), hn::Sqrt(x))));

struct Sigmoid {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V one = hn::Set(d, 1);
    const V small = Exp::Apply(d, hn::Neg(hn::Abs(x)));  // It cannot overflow.
    return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
  }
};

KEYRAIL_VECTOR_OP(Silu, (D d, V x), hn::Mul(x, Sigmoid::Apply(d, x)));

// x times the normal distribution function of x.
struct Gelu {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V half = hn::Set(d, 0.5);
    return hn::Mul(x, hn::MulAdd(Erf::Apply(d, hn::Mul(x, hn::Set(d, M_SQRT1_2))), half, half));
  }
};

// A weighted minimax fit of log(erfc(t / sqrt(2))) / t up to 6, beyond which it keeps falling.
// The tail that it gives is within 1e-8 of the true one, at a third of the cost of erf.
constexpr std::array kLogTail = {-2.01475707e-08, 5.94256846e-07,  -7.52722917e-06, 5.21578077e-05,
                                 -0.00018954312,  -1.17151121e-05, 0.004832434,     -0.0363625623,
                                 -0.318303138,    -0.79788512};

// In two passes over each block, since one long chain of steps would keep the processor waiting.
void GeluOfFloats(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  constexpr int64_t kBlock = 256;
  HWY_ALIGN float logs[kBlock];
  const Tag<float> d;
  for (int64_t first = 0; first < count; first += kBlock) {
    const void* block = static_cast<const float*>(in[0]) + (repeated != 0 ? 0 : first);
    const Input<Tag<float>> input(&block, repeated, 0);
    const int64_t length = std::min(kBlock, count - first);
    ForEachVector<float>(length, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const auto t = hn::Abs(input.Load(place));
      hn::Store(hn::Mul(t, Polynomial(d, t, kLogTail)), d, logs + place.index);
    });
    ForEachVector<float>(length, [&](auto place) KEYRAIL_INLINE_LAMBDA {
      const auto x = input.Load(place);
      const auto tail = hn::Mul(hn::Set(d, 0.5), Exp::Apply(d, hn::Load(d, logs + place.index)));
      const auto below = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(hn::Set(d, 1), tail));
      place.Store(hn::Mul(x, below), d, static_cast<float*>(out) + first);
    });
  }
}

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
struct GeluTanh {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    constexpr double kScale = -2 * M_2_SQRTPI * M_SQRT1_2;
    const V slope = hn::MulAdd(hn::Mul(x, x), hn::Set(d, kScale * 0.044715), hn::Set(d, kScale));
    return hn::Div(x, hn::Add(hn::Set(d, 1), Exp::Apply(d, hn::Mul(x, slope))));
  }
};

// A positive normal x as 2^exponent (1 + fraction), with 1 + fraction within sqrt(2) times of 1.
template <typename T>
struct SplitLog {
  HWY_INLINE explicit SplitLog(Vec<T> x) {
    const Tag<T> d;
    const hn::RebindToUnsigned<Tag<T>> bits;
    constexpr int kShift = hwy::MantissaBits<T>();
    const auto above = hn::Sub(hn::BitCast(bits, x), hn::BitCast(bits, hn::Set(d, M_SQRT1_2)));
    const auto whole = hn::ShiftRight<kShift>(hn::BitCast(hn::RebindToSigned<Tag<T>>(), above));
    const auto near_one =
        hn::Sub(hn::BitCast(bits, x), hn::ShiftLeft<kShift>(hn::BitCast(bits, whole)));
    exponent = hn::ConvertTo(d, whole);
    fraction = hn::Sub(hn::BitCast(d, near_one), hn::Set(d, 1));
    applies = hn::And(hn::Ge(x, hn::Set(d, std::numeric_limits<T>::min())), hn::Lt(x, hn::Inf(d)));
  }

  Vec<T> exponent;
  Vec<T> fraction;
  hn::Mask<Tag<T>> applies;
};

// The log of floats, without a division.
struct FloatLog {
  // A minimax fit of (log(1 + f) - f) / f^2.
  static constexpr std::array kTail = {-0.0762306818, 0.129055159,  -0.132429846,
                                       0.141816333,   -0.166090561, 0.200019847,
                                       -0.250015848,  0.333333255,  -0.499999883};

  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const auto [e, f, applies] = SplitLog<float>(x);
    const V near = hn::MulAdd(hn::Mul(f, f), Polynomial(d, f, kTail), f);
    const V log = hn::MulAdd(e, hn::Set(d, M_LN2), near);
    return hn::AllTrue(d, applies) ? log : hn::IfThenElse(applies, log, Log::Apply(d, x));
  }
};

#if HWY_NATIVE_FMA

// A number with about twice the digits of T, as a sum.
template <typename T>
struct Pair {
  static HWY_INLINE Pair Of(long double x) {
    return {hn::Set(Tag<T>(), x), hn::Set(Tag<T>(), x - static_cast<T>(x))};
  }
  static HWY_INLINE Pair Product(Vec<T> a, Vec<T> b) {
    return {hn::Mul(a, b), hn::MulSub(a, b, hn::Mul(a, b))};
  }
  // `large` is zero, or at least as large as `small`.
  static HWY_INLINE Pair Sum(Vec<T> large, Vec<T> small) {
    return {hn::Add(large, small), hn::Add(hn::Sub(large, hn::Add(large, small)), small)};
  }

  HWY_INLINE Pair Times(Vec<T> v) const {
    const Pair product = Product(high, v);
    return {product.high, hn::MulAdd(low, v, product.low)};
  }
  HWY_INLINE Pair Times(Pair other) const {
    const Pair product = Times(other.high);
    return {product.high, hn::MulAdd(high, other.low, product.low)};
  }
  HWY_INLINE Pair Plus(Pair small) const {
    const Pair sum = Sum(high, small.high);
    return {sum.high, hn::Add(sum.low, hn::Add(low, small.low))};
  }

  Vec<T> high;
  Vec<T> low;
};

// exp(y log(x)) in pairs, so that a power which T holds exactly is exact. It leaves negative and
// special operands, and powers near the ends of the range, to SLEEF, which is far slower.
template <typename T>
struct QuickPow {
  static constexpr bool kFloat = sizeof(T) == 4;
  static constexpr long double kLn2 = std::numbers::ln2_v<long double>;
  // Of 2/5 + 2z/7 + 2z^2/9 + ...
  static constexpr auto kSeries = [] {
    std::array<double, kFloat ? 4 : 10> terms{};
    for (size_t i = 0; i < terms.size(); ++i) terms[terms.size() - 1 - i] = 2.0 / (2 * i + 5);
    return terms;
  }();

  // log(1 + f) is 2s + 2s^3/3 + 2s^5/5 + ..., where s = f / (2 + f).
  static HWY_INLINE Pair<T> LogOf(Tag<T> d, Vec<T> exponent, Vec<T> f) {
    const auto s = hn::Div(f, hn::Add(f, hn::Set(d, 2)));
    const auto twice = hn::Add(s, s);
    const auto z = Pair<T>::Product(s, s);
    const auto rest = hn::Mul(z.high, Polynomial(d, z.high, kSeries));
    const auto two_thirds = Pair<T>::Of(2.0L / 3);
    const auto factor = Pair<T>::Sum(two_thirds.high, rest);
    const auto tail = z.Times(s).Times({factor.high, hn::Add(factor.low, two_thirds.low)});
    // What the division left over adds about itself over 1 + s.
    const auto left_over = hn::NegMulAdd(s, f, hn::Sub(f, twice));
    const auto scaled = hn::NegMulAdd(left_over, s, left_over);
    const auto near = Pair<T>{twice, hn::MulAdd(scaled, z.high, scaled)}.Plus(tail);
    return Pair<T>::Of(kLn2).Times(exponent).Plus(near);
  }

  static HWY_INLINE Vec<T> ExpOf(Tag<T> d, Pair<T> t) {
    const hn::RebindToUnsigned<Tag<T>> bits;
    const auto rounder = hn::Set(d, kFloat ? 0x1.8p23 : 0x1.8p52);
    const auto rounded = hn::MulAdd(t.high, hn::Set(d, M_LOG2E), rounder);
    const auto n = hn::Sub(rounded, rounder);
    const auto ln2 = Pair<T>::Of(kLn2);
    const auto r =
        Pair<T>::Sum(hn::NegMulAdd(n, ln2.high, t.high), hn::NegMulAdd(n, ln2.low, t.low));
    const auto head = Pair<T>::Sum(hn::Set(d, 1), r.high);
    const auto tail = hn::MulAdd(hn::Mul(r.high, r.high),
                                 Polynomial(d, r.high, InverseFactorials<kFloat ? 8 : 13, 2>()),
                                 hn::Add(head.low, r.low));
    const auto power = hn::ShiftLeft<hwy::MantissaBits<T>()>(hn::BitCast(bits, rounded));
    return hn::BitCast(d, hn::Add(hn::BitCast(bits, hn::Add(head.high, tail)), power));
  }

  // In two passes over each block, since one long chain of steps would keep the processor waiting.
  static void Loop(void* out, const void* const* in, uint32_t repeated, int64_t count) {
    constexpr int64_t kBlock = 512;
    HWY_ALIGN T high[kBlock];
    HWY_ALIGN T low[kBlock];
    const Tag<T> d;
    for (int64_t first = 0; first < count; first += kBlock) {
      const auto from = [&](int k) {
        return static_cast<const T*>(in[k]) + ((repeated >> k & 1) != 0 ? 0 : first);
      };
      const void* block[] = {from(0), from(1)};
      const Input<Tag<T>> x(block, repeated, 0);
      const Input<Tag<T>> y(block, repeated, 1);
      const int64_t length = std::min(kBlock, count - first);
      ForEachVector<T>(length, [&](auto place) KEYRAIL_INLINE_LAMBDA {
        const SplitLog<T> split(x.Load(place));
        const Pair<T> t = LogOf(d, split.exponent, split.fraction).Times(y.Load(place));
        place.Store(hn::IfThenElse(split.applies, t.high, hn::Inf(d)), d, high);
        place.Store(t.low, d, low);
      });
      ForEachVector<T>(length, [&](auto place) KEYRAIL_INLINE_LAMBDA {
        const Pair<T> t = {place.Load(d, high), place.Load(d, low)};
        const auto applies = hn::Lt(hn::Abs(t.high), hn::Set(d, kFloat ? 86 : 707));
        auto power = ExpOf(d, t);
        if (HWY_UNLIKELY(!hn::AllTrue(d, applies))) {
          power = hn::IfThenElse(applies, power, Pow::Apply(d, x.Load(place), y.Load(place)));
        }
        place.Store(power, d, static_cast<T*>(out) + first);
      });
    }
  }
};

template <typename T>
constexpr MapLoop kAnyPower = QuickPow<T>::Loop;
#else
template <typename T>
constexpr MapLoop kAnyPower = LoopOf<Pow, T>();
#endif

template <typename T>
void Power(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  const T exponent = (repeated & 2) != 0 ? *static_cast<const T*>(in[1]) : 0;
  MapLoop loop = kAnyPower<T>;
  if (exponent == 2) loop = LoopOf<Square, T>();
  if (exponent == 3) loop = LoopOf<Cube, T>();
  if (exponent == -1) loop = LoopOf<Reciprocal, T>();
  if (exponent == 0.5) loop = LoopOf<PowerOfAHalf, T>();
  loop(out, in, repeated, count);
}

void AddLoops(Loops& loops) {
  AddMap<Exp>(loops, "exp", Floats());
  AddMap<FloatLog>(loops, "log", Types<float>());
  AddMap<Log>(loops, "log", Types<double>());
  AddMap<Sqrt>(loops, "sqrt", Floats());
  AddMap<Tanh>(loops, "tanh", Floats());
  AddMap<Erf>(loops, "erf", Floats());
  AddMap<Sigmoid>(loops, "sigmoid", Floats());
  AddMap<Silu>(loops, "silu", Floats());
  loops.map("gelu", KR_DTYPE_FLOAT32) = GeluOfFloats;
  AddMap<Gelu>(loops, "gelu", Types<double>());
  AddMap<GeluTanh>(loops, "gelu_tanh", Floats());
  loops.map("pow", KR_DTYPE_FLOAT32) = Power<float>;
  loops.map("pow", KR_DTYPE_FLOAT64) = Power<double>;
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddElementaryLoops)
#endif
