// Loops for the everyday arithmetic of complex numbers, whose parts alternate in a vector.
#define HWY_TARGET_INCLUDE "libs/loops/complex.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {
namespace {

KEYRAIL_VECTOR_OP(Subtract, (D, V a, V b), hn::Sub(a, b));
// It rounds as scalar::ComplexMultiply does.
KEYRAIL_VECTOR_OP(Multiply, (D d, V a, V b),
                  hn::AddSub(hn::Mul(hn::DupEven(a), b),
                             hn::Mul(hn::DupOdd(a), hn::Reverse2(d, b))));

template <typename Op, typename T>
void MapParts(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  const Tag<T> d;
  const T* const parts[] = {static_cast<const T*>(in[0]), static_cast<const T*>(in[1])};
  const auto load = [&](auto place, int k) KEYRAIL_INLINE_LAMBDA {
    if ((repeated >> k & 1) == 0) return place.Load(d, parts[k]);
    return hn::OddEven(hn::Set(d, parts[k][1]), hn::Set(d, parts[k][0]));
  };
  ForEachVector<T>(2 * count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    place.Store(Op::Apply(d, load(place, 0), load(place, 1)), d, static_cast<T*>(out));
  });
}

template <typename T>
void AddLoopsOf(Loops& loops) {
  constexpr KrDType kDType = kDTypeOf<std::complex<T>>;
  loops.map("add", kDType) = MapParts<Add, T>;
  loops.map("subtract", kDType) = MapParts<Subtract, T>;
  loops.map("multiply", kDType) = MapParts<Multiply, T>;
}

void AddLoops(Loops& loops) {
  AddLoopsOf<float>(loops);
  AddLoopsOf<double>(loops);
}

}  // namespace
}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
KEYRAIL_EXPORT_LOOPS(AddComplexLoops)
#endif
