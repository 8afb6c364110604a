// Makes a MapLoop of a function of vectors.
#if defined(KEYRAIL_LOOPS_MAP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef KEYRAIL_LOOPS_MAP_INL_H_
#undef KEYRAIL_LOOPS_MAP_INL_H_
#else
#define KEYRAIL_LOOPS_MAP_INL_H_
#endif

#include "libs/loops/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::HWY_NAMESPACE {

// One input of a MapLoop, read through a tag D. The test for a repeated element always goes the
// same way, and costs less than a copy of the loop for each case would.
template <typename D>
class Input {
 public:
  HWY_INLINE Input(const void* const* in, uint32_t repeated, int k)
      : data_(static_cast<const hn::TFromD<D>*>(in[k])), repeated_((repeated >> k & 1) != 0) {}

  template <typename Place>
  HWY_INLINE hn::Vec<D> Load(Place place) const {
    if (!repeated_) return place.Load(D(), data_);
    hn::TFromD<D> element;
    std::memcpy(&element, data_, sizeof(element));  // It may have another type of the same size.
    return hn::Set(D(), element);
  }

 private:
  const hn::TFromD<D>* data_;
  bool repeated_;
};

// An Op that gives a mask makes bools.
template <typename Op, typename T, int... k>
void MapVectors(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  const Input<Tag<T>> inputs[] = {{in, repeated, k}...};
  ForEachVector<T>(count, [&](auto place) KEYRAIL_INLINE_LAMBDA {
    const Tag<T> d;
    const auto result = Op::Apply(d, inputs[k].Load(place)...);
    if constexpr (std::is_same_v<decltype(result), const Vec<T>>) {
      place.Store(result, d, static_cast<T*>(out));
    } else {
      const hn::RebindToUnsigned<Tag<T>> bits;
      const hn::Rebind<uint8_t, Tag<T>> bytes;
      const auto ones = hn::IfThenElseZero(hn::RebindMask(bits, result), hn::Set(bits, 1));
      if constexpr (sizeof(T) == 1) {
        place.Store(ones, bytes, static_cast<uint8_t*>(out));
      } else {
        place.Store(hn::TruncateTo(bytes, ones), bytes, static_cast<uint8_t*>(out));
      }
    }
  });
}

template <typename Op, typename T>
constexpr MapLoop LoopOf() {
  if constexpr (requires(Vec<T> v) { Op::Apply(Tag<T>(), v); }) {
    return MapVectors<Op, T, 0>;
  } else {
    return MapVectors<Op, T, 0, 1>;
  }
}

template <typename Op, typename... T>
void AddMap(Loops& loops, const char* op, Types<T...>) {
  ((loops.map(op, kDTypeOf<T>) = LoopOf<Op, T>()), ...);
}

// For an Op that treats signed and unsigned integers alike, so that they can share loops.
template <typename Op>
void AddIntegerMap(Loops& loops, const char* op) {
  AddMap<Op>(loops, op, Unsigned());
  for (int i = 0; i < 4; ++i) loops.map(op, KR_DTYPE_INT8 + i) = loops.map(op, KR_DTYPE_UINT8 + i);
}

// Op on bytes that have been made 0 or 1.
template <typename Op>
struct OnBools {
  template <typename D, typename... V>
  static HWY_INLINE auto Apply(D d, V... v) -> decltype(Op::Apply(d, v...)) {
    return Op::Apply(d, hn::Min(v, hn::Set(d, 1))...);
  }
};

template <typename Op>
void AddBoolMap(Loops& loops, const char* op) {
  loops.map(op, KR_DTYPE_BOOL) = LoopOf<OnBools<Op>, uint8_t>();
}

}  // namespace keyrail::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
