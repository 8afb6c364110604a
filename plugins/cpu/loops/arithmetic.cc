// Pointwise loops for arithmetic and bits.
#define HWY_TARGET_INCLUDE "plugins/cpu/loops/arithmetic.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "plugins/cpu/loops/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::cpu::HWY_NAMESPACE {
namespace {

KEYRAIL_VECTOR_OP(Subtract, (D, V a, V b), hn::Sub(a, b));
KEYRAIL_VECTOR_OP(Multiply, (D, V a, V b), hn::Mul(a, b));
KEYRAIL_VECTOR_OP(Divide, (D, V a, V b), hn::Div(a, b));
KEYRAIL_VECTOR_OP(And, (D, V a, V b), hn::And(a, b));
KEYRAIL_VECTOR_OP(Or, (D, V a, V b), hn::Or(a, b));
KEYRAIL_VECTOR_OP(Xor, (D, V a, V b), hn::Xor(a, b));
KEYRAIL_VECTOR_OP(Invert, (D, V x), hn::Not(x));
KEYRAIL_VECTOR_OP(LogicalNot, (D d, V x), hn::Xor(x, hn::Set(d, 1)));
KEYRAIL_VECTOR_OP(FlipSign, (D, V x), hn::Neg(x));
KEYRAIL_VECTOR_OP(FromZero, (D d, V x), hn::Sub(hn::Zero(d), x));
KEYRAIL_VECTOR_OP(Abs, (D, V x), hn::Abs(x));
KEYRAIL_VECTOR_OP(Same, (D, V x), x);
KEYRAIL_VECTOR_OP(Relu, (D d, V x), hn::IfThenZeroElse(hn::Le(x, hn::Zero(d)), x));

// Negates without a sign, for which wrapping is defined.
struct WrappingAbs {
  template <typename D, typename V>
  static HWY_INLINE V Apply(D d, V x) {
    const hn::RebindToUnsigned<D> bits;
    return hn::Max(x, hn::BitCast(d, FromZero::Apply(bits, hn::BitCast(bits, x))));
  }
};

template <typename Op>
void AddBitwise(Loops& loops, Map op) {
  AddIntegerMap<Op>(loops, op);
  AddBoolMap<Op>(loops, op);
}

template <typename Op>
void AddWrapping(Loops& loops, Map op) {
  AddIntegerMap<Op>(loops, op);
  AddMap<Op>(loops, op, Floats());
}

void AddLoops(Loops& loops) {
  AddWrapping<Add>(loops, Map::kAdd);
  AddBoolMap<Or>(loops, Map::kAdd);
  AddWrapping<Subtract>(loops, Map::kSubtract);
  AddWrapping<Multiply>(loops, Map::kMultiply);
  AddBoolMap<And>(loops, Map::kMultiply);
  AddMap<Divide>(loops, Map::kDivide, Floats());

  AddBitwise<And>(loops, Map::kAnd);
  AddBitwise<Or>(loops, Map::kOr);
  AddBitwise<Xor>(loops, Map::kXor);
  AddIntegerMap<Invert>(loops, Map::kInvert);
  AddBoolMap<LogicalNot>(loops, Map::kInvert);

  AddIntegerMap<FromZero>(loops, Map::kNegative);
  AddMap<FlipSign>(loops, Map::kNegative, Floats());
  AddMap<Abs>(loops, Map::kAbs, Floats());
  AddMap<WrappingAbs>(loops, Map::kAbs, Signed());
  AddMap<Relu>(loops, Map::kRelu, Floats());
  AddMap<Relu>(loops, Map::kRelu, Signed());
  for (const Map op : {Map::kAbs, Map::kRelu}) {
    AddMap<Same>(loops, op, Unsigned());
    AddBoolMap<Same>(loops, op);
  }
}

}  // namespace
}  // namespace keyrail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddArithmeticLoops)
#endif
