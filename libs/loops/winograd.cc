#include "libs/loops/winograd.h"

#include <algorithm>

#define HWY_TARGET_INCLUDE "libs/loops/winograd.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled for each target have to follow that one.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace keyrail::loops::winograd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kSlack / 2> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
using Vec = hn::Vec<decltype(kTag)>;

// Each transform works on three or four values along one axis, and then along the other.
struct Four {
  Vec v[4];
};

HWY_INLINE Four OfFilter(Vec a, Vec b, Vec c) {
  const Vec half = hn::Set(kTag, 0.5F);
  const Vec ends = hn::Add(a, c);
  return {a, hn::Mul(hn::Add(ends, b), half), hn::Mul(hn::Sub(ends, b), half), c};
}

HWY_INLINE Four OfInput(Vec a, Vec b, Vec c, Vec d) {
  return {hn::Sub(a, c), hn::Add(b, c), hn::Sub(c, b), hn::Sub(b, d)};
}

HWY_INLINE void OfOutput(const Four& m, Vec& even, Vec& odd) {
  even = hn::Add(hn::Add(m.v[0], m.v[1]), m.v[2]);
  odd = hn::Sub(hn::Sub(m.v[1], m.v[2]), m.v[3]);
}

// Stores the points of one column.
HWY_INLINE void Store(const Four& column, float* to, int64_t gap) {
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) hn::StoreU(column.v[i], kTag, to + gap * 4 * i);
}

HWY_INLINE void TransformVectorOfFilters(float* to, int64_t gap, const float* filters) {
  // First along the rows of all the filters, which then lie three to a filter.
  HWY_ALIGN float columns[4][3 * kLanes];
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) {
    Vec taps[3];
    hn::LoadInterleaved3(kTag, filters + kLanes * 3 * i, taps[0], taps[1], taps[2]);
    const Four row = OfFilter(taps[0], taps[1], taps[2]);
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) hn::Store(row.v[j], kTag, columns[j] + i * kLanes);
  }
#pragma GCC unroll 4
  for (int j = 0; j < 4; ++j) {
    Vec taps[3];
    hn::LoadInterleaved3(kTag, columns[j], taps[0], taps[1], taps[2]);
    Store(OfFilter(taps[0], taps[1], taps[2]), to + j * gap, gap);
  }
}

void Filters(Runs to, const float* filters, int64_t count) {
  float last[9 * kLanes] = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const float* from = filters + 9 * i;
    if (i + kLanes > count) {
      std::copy_n(from, 9 * (count - i), last);
      from = last;
    }
    TransformVectorOfFilters(to.first + i, to.gap, from);
  }
}

// What a vector stores past the end of a row of tiles, the next row overwrites.
void Inputs(Runs to, Band from) {
  for (int64_t y = 0; y < from.down; ++y) {
    for (int64_t x = 0; x < from.across; x += kLanes) {
      Four rows[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const float* row = from.first + (2 * y + i) * from.stride + 2 * x;
        Vec in[4];
        hn::LoadInterleaved2(kTag, row, in[0], in[1]);
        hn::LoadInterleaved2(kTag, row + 2, in[2], in[3]);
        rows[i] = OfInput(in[0], in[1], in[2], in[3]);
      }
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        Store(OfInput(rows[0].v[j], rows[1].v[j], rows[2].v[j], rows[3].v[j]),
              to.first + j * to.gap + y * from.across + x, to.gap);
      }
    }
  }
}

bool Outputs(Band to, Runs from, float bias) {
  const Vec offset = hn::Set(kTag, bias);
  Vec zeros = hn::Zero(kTag);  // Or NaNs.
  for (int64_t y = 0; y < to.down; ++y) {
    for (int64_t x = 0; x < to.across; x += kLanes) {
      Four rows[2];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        Four column;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          column.v[i] = hn::LoadU(kTag, from.first + (4 * i + j) * from.gap + y * to.across + x);
        }
        OfOutput(column, rows[0].v[j], rows[1].v[j]);
      }
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        Vec even;
        Vec odd;
        OfOutput(rows[i], even, odd);
        zeros = hn::MulAdd(hn::Add(even, odd), hn::Zero(kTag), zeros);
        hn::StoreInterleaved2(hn::Add(even, offset), hn::Add(odd, offset), kTag,
                              to.first + (2 * y + i) * to.stride + 2 * x);
      }
    }
  }
  return hn::AllFalse(kTag, hn::IsNaN(zeros));
}

}  // namespace
}  // namespace keyrail::loops::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace keyrail::loops::winograd {

HWY_EXPORT(Filters);
HWY_EXPORT(Inputs);
HWY_EXPORT(Outputs);

void TransformFilters(Runs to, const float* filters, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Filters)(to, filters, count);
}

void TransformInputs(Runs to, Band from) { HWY_DYNAMIC_DISPATCH(Inputs)(to, from); }

bool TransformOutputs(Band to, Runs from, float bias) {
  return HWY_DYNAMIC_DISPATCH(Outputs)(to, from, bias);
}

}  // namespace keyrail::loops::winograd
#endif
