// Pointwise loops that compare and select.
#define HWY_TARGET_INCLUDE "libs/loops/comparison.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

KEYRAIL_VECTOR_OP(Equal, (D, V a, V b), hn::Eq(a, b));
KEYRAIL_VECTOR_OP(NotEqual, (D, V a, V b), hn::Not(hn::Eq(a, b)));  // True of NaN, unlike hn::Ne.
KEYRAIL_VECTOR_OP(Less, (D, V a, V b), hn::Lt(a, b));
KEYRAIL_VECTOR_OP(LessEqual, (D, V a, V b), hn::Le(a, b));
KEYRAIL_VECTOR_OP(IsNan, (D, V x), hn::IsNaN(x));

template <typename T>
void Where(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  const Input<hn::Rebind<uint8_t, Tag<T>>> condition(in, repeated, 0);
  const Input<Tag<T>> yes(in, repeated, 1);
  const Input<Tag<T>> no(in, repeated, 2);
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    Vec<T> truth;
    if constexpr (sizeof(T) == 1) {
      truth = condition.Load(place);
    } else {
      truth = hn::PromoteTo(d, condition.Load(place));
    }
    place.Store(hn::IfThenElse(hn::Eq(truth, hn::Zero(d)), no.Load(place), yes.Load(place)), d,
                static_cast<T*>(out));
  });
}

template <typename... T>
void AddWhere(Loops& loops, Types<T...>) {
  for (KrDType dtype = 1; dtype < kNumDTypes; ++dtype) {
    MapLoop& loop = loops.map("where", dtype);
    ((loop = ItemSize(dtype) == sizeof(T) ? Where<T> : loop), ...);
  }
}

template <typename Op>
void AddEquality(Loops& loops, const char* op) {
  AddBoolMap<Op>(loops, op);
  AddIntegerMap<Op>(loops, op);
  AddMap<Op>(loops, op, Floats());
}

template <typename Op>
void AddOrdering(Loops& loops, const char* op) {
  AddBoolMap<Op>(loops, op);
  AddMap<Op>(loops, op, Signed());
  AddMap<Op>(loops, op, Unsigned());
  AddMap<Op>(loops, op, Floats());
}

void AddLoops(Loops& loops) {
  AddEquality<Equal>(loops, "equal");
  AddEquality<NotEqual>(loops, "not_equal");
  AddOrdering<Less>(loops, "less");
  AddOrdering<LessEqual>(loops, "less_equal");
  AddOrdering<Maximum>(loops, "maximum");
  AddOrdering<Minimum>(loops, "minimum");
  AddMap<IsNan>(loops, "isnan", Floats());
  AddWhere(loops, Unsigned());
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddComparisonLoops)
#endif
