// Runs a fold over any axes of a tensor of any layout and dtype.
#pragma once

#include <vector>

#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu {

inline constexpr uint64_t kAllAxes = ~uint64_t{0};

struct Reduction {
  Fold fold;
  const KrTensor* in;  // Not empty.
  uint64_t axes;       // A bit for each axis that is folded.
  KrDType dtype;       // The elements count as if they had been cast to this.
  bool average;        // Divides a sum by the number of its terms.
  std::byte* out;      // Row-major. It gets the positions, if the fold finds any.
  KrDType out_dtype;
  const FoldLoops* loops = nullptr;  // Stand in for those of `fold`, on the same dtype.
  // A deviation is an element less what `out` holds beforehand.
  enum class Terms : uint8_t { kElements, kDeviations, kSquaredDeviations };
  Terms terms = Terms::kElements;
};

// The order in which the terms of each result are combined. They are counted along `axes`, from the
// outermost. Each `line` of them is cut into leaves of `depth`, the last of which may be shorter. A
// loop folds each leaf, and a tree joins the leaves: its first branch has the largest power of two
// that leaves some for the second. A leaf is a box in the axes, so a fused part can make one whole.
struct FoldOrder {
  std::vector<int> axes;
  bool by_rows;  // Which of FoldLoops' two takes the leaves.
  int64_t line;
  int64_t depth;
};

// The order of Reduce, which depends only on these.
FoldOrder OrderOfReduce(Fold fold, const KrLayout& in, uint64_t axes, KrDType dtype);

void Reduce(const Reduction& reduction);

inline bool Locates(Fold fold) { return fold == Fold::kArgMax || fold == Fold::kArgMin; }

// The dtype of the loops that fold elements of `dtype`.
KrDType FoldDType(Fold fold, KrDType dtype);

// The least element of a tensor of signed integers that is not empty.
inline int64_t Lowest(const KrTensor* in) {
  int64_t lowest = 0;
  Reduce({Fold::kMin, in, kAllAxes, DTypeOf(in), false, reinterpret_cast<std::byte*>(&lowest),
          KR_DTYPE_INT64});
  return lowest;
}

}  // namespace keyrail::cpu
