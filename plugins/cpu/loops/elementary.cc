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

struct Sigmoid {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V one = hn::Set(d, 1);
    const V small = Exp::Apply(d, hn::Neg(hn::Abs(x)));  // It cannot overflow.
    return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
  }
};

KEYRAIL_VECTOR_OP(Silu, (D d, V x), hn::Mul(x, Sigmoid::Apply(d, x)));

struct Gelu {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const V half = hn::Set(d, 0.5);
    const V erf = Erf::Apply(d, hn::Mul(x, hn::Set(d, M_SQRT1_2)));
    return hn::Mul(x, hn::MulAdd(erf, half, half));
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
  const MapLoop loop =
      exponent == 2 ? LoopOf<Square, T>() : (exponent == 3 ? LoopOf<Cube, T>() : LoopOf<Pow, T>());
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
