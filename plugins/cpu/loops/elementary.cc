// Pointwise loops for elementary functions and activations.
#define HWY_TARGET_INCLUDE "plugins/cpu/loops/elementary.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "plugins/cpu/loops/map-inl.h"
#include "plugins/cpu/loops/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::cpu::HWY_NAMESPACE {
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
  // A weighted minimax fit of log(erfc(t / sqrt(2))) / t up to 6, beyond which it keeps falling.
  // The tail that it gives is within 1e-8 of the true one, at a third of the cost of erf.
  static constexpr std::array kLogTail = {
      -2.01475707e-08, 5.94256846e-07, -7.52722917e-06, 5.21578077e-05, -0.00018954312,
      -1.17151121e-05, 0.004832434,    -0.0363625623,   -0.318303138,   -0.79788512};

  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V half = hn::Set(d, 0.5);
    if constexpr (sizeof(hn::TFromD<D>) == 4) {
      const V t = hn::Abs(x);
      const V tail = hn::Mul(half, Exp::Apply(d, hn::Mul(t, Polynomial(d, t, kLogTail))));
      return hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(hn::Set(d, 1), tail)));
    } else {
      return hn::Mul(x, hn::MulAdd(Erf::Apply(d, hn::Mul(x, hn::Set(d, M_SQRT1_2))), half, half));
    }
  }
};

// (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper and does not cancel.
struct GeluTanh {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    constexpr double kScale = -2 * M_2_SQRTPI * M_SQRT1_2;
    const V slope = hn::MulAdd(hn::Mul(x, x), hn::Set(d, kScale * 0.044715), hn::Set(d, kScale));
    return hn::Div(x, hn::Add(hn::Set(d, 1), Exp::Apply(d, hn::Mul(x, slope))));
  }
};

template <typename T>
void Power(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  const T exponent = (repeated & 2) != 0 ? *static_cast<const T*>(in[1]) : 0;
  MapLoop loop = LoopOf<Pow, T>();
  if (exponent == 2) loop = LoopOf<Square, T>();
  if (exponent == 3) loop = LoopOf<Cube, T>();
  if (exponent == -1) loop = LoopOf<Reciprocal, T>();
  if (exponent == 0.5) loop = LoopOf<PowerOfAHalf, T>();
  loop(out, in, repeated, count);
}

void AddLoops(Loops& loops) {
  AddMap<Exp>(loops, Map::kExp, Floats());
  AddMap<Log>(loops, Map::kLog, Floats());
  AddMap<Sqrt>(loops, Map::kSqrt, Floats());
  AddMap<Tanh>(loops, Map::kTanh, Floats());
  AddMap<Erf>(loops, Map::kErf, Floats());
  AddMap<Sigmoid>(loops, Map::kSigmoid, Floats());
  AddMap<Silu>(loops, Map::kSilu, Floats());
  AddMap<Gelu>(loops, Map::kGelu, Floats());
  AddMap<GeluTanh>(loops, Map::kGeluTanh, Floats());
  loops.map(Map::kPow, KR_DTYPE_FLOAT32) = Power<float>;
  loops.map(Map::kPow, KR_DTYPE_FLOAT64) = Power<double>;
}

}  // namespace
}  // namespace keyrail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddElementaryLoops)
#endif
