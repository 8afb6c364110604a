// Pointwise loops for arithmetic and bits.
#define HWY_TARGET_INCLUDE "libs/loops/arithmetic.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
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

// Op in float32 on the bits of half floats, which saves three passes that only convert.
template <typename Op, typename Half>
void MapHalves(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  using Bits = hn::Rebind<uint16_t, Tag<float>>;
  const Input<Bits> a(in, repeated, 0);
  const Input<Bits> b(in, repeated, 1);
  ForEachVector<float>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<float> d;
    const hn::Rebind<Half, Tag<float>> halves;
    const auto result = Op::Apply(d, hn::PromoteTo(d, hn::BitCast(halves, a.Load(place))),
                                  hn::PromoteTo(d, hn::BitCast(halves, b.Load(place))));
    place.Store(hn::BitCast(Bits(), hn::DemoteTo(halves, result)), Bits(),
                static_cast<uint16_t*>(out));
  });
}

// For an Op so cheap that, in the cache, the loop around it would take most of the time. A repeated
// element is read from a block of copies, so the loop needs no test for it.
template <typename Op, typename T, int... k>
void MapBlocks(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  constexpr int64_t kBlock = 4 * kLanes<T>;
  if (count < 4 * kBlock) return MapVectors<Op, T, k...>(out, in, repeated, count);
  const Tag<T> d;
  HWY_ALIGN T copies[sizeof...(k)][kBlock];
  const int64_t steps[] = {((repeated >> k & 1) != 0 ? 0 : kBlock)...};
  const auto start = [&](int input) KEYRAIL_INLINE_LAMBDA -> const T* {
    const auto* first = static_cast<const T*>(in[input]);
    if (steps[input] != 0) return first;
    KEYRAIL_UNROLL
    for (int i = 0; i < kBlock; i += kLanes<T>) hn::Store(hn::Set(d, *first), d, copies[input] + i);
    return copies[input];
  };
  const T* from[] = {start(k)...};
  auto* to = static_cast<T*>(out);
  for (T* const end = to + count / kBlock * kBlock; to != end; to += kBlock) {
    KEYRAIL_UNROLL
    for (int i = 0; i < kBlock; i += kLanes<T>) {
      hn::StoreU(Op::Apply(d, hn::LoadU(d, from[k] + i)...), d, to + i);
    }
    ((from[k] += steps[k]), ...);
  }
  const void* const rest[] = {from[k]...};
  if (count % kBlock != 0) MapVectors<Op, T, k...>(to, rest, repeated, count % kBlock);
}

template <typename Op, int... k>
void AddBlockMap(Loops& loops, const char* op) {
  loops.map(op, KR_DTYPE_FLOAT32) = MapBlocks<Op, float, k...>;
  loops.map(op, KR_DTYPE_FLOAT64) = MapBlocks<Op, double, k...>;
}

template <typename Op>
void AddFloating(Loops& loops, const char* op) {
  AddBlockMap<Op, 0, 1>(loops, op);
#if HWY_TARGET != HWY_SSE2  // Highway's emulation of float16 there has no infinities.
  loops.map(op, KR_DTYPE_FLOAT16) = MapHalves<Op, hwy::float16_t>;
  loops.map(op, KR_DTYPE_BFLOAT16) = MapHalves<Op, hwy::bfloat16_t>;
#endif
}

template <typename Op>
void AddBitwise(Loops& loops, const char* op) {
  AddIntegerMap<Op>(loops, op);
  AddBoolMap<Op>(loops, op);
}

template <typename Op>
void AddWrapping(Loops& loops, const char* op) {
  AddIntegerMap<Op>(loops, op);
  AddFloating<Op>(loops, op);
}

void AddLoops(Loops& loops) {
  AddWrapping<Add>(loops, "add");
  AddBoolMap<Or>(loops, "add");
  AddWrapping<Subtract>(loops, "subtract");
  AddWrapping<Multiply>(loops, "multiply");
  AddBoolMap<And>(loops, "multiply");
  AddFloating<Divide>(loops, "divide");

  AddBitwise<And>(loops, "bitwise_and");
  AddBitwise<Or>(loops, "bitwise_or");
  AddBitwise<Xor>(loops, "bitwise_xor");
  AddIntegerMap<Invert>(loops, "bitwise_invert");
  AddBoolMap<LogicalNot>(loops, "bitwise_invert");
  AddBoolMap<And>(loops, "logical_and");
  AddBoolMap<Or>(loops, "logical_or");
  AddBoolMap<Xor>(loops, "logical_xor");
  AddBoolMap<LogicalNot>(loops, "logical_not");

  AddIntegerMap<FromZero>(loops, "negative");
  AddBlockMap<FlipSign, 0>(loops, "negative");
  AddBlockMap<Abs, 0>(loops, "abs");
  AddMap<WrappingAbs>(loops, "abs", Signed());
  AddBlockMap<Relu, 0>(loops, "relu");
  AddMap<Relu>(loops, "relu", Signed());
  for (const char* op : {"abs", "relu"}) {
    AddMap<Same>(loops, op, Unsigned());
    AddBoolMap<Same>(loops, op);
  }
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddArithmeticLoops)
#endif
