// The graph that a device is compiling, as the passes of its compiler share it.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "keyrail/compile.h"
#include "keyrail/sdk/call.h"

namespace keyrail::fusion {

inline constexpr int32_t kNoValue = -1;

// Cheap to copy. It lasts as long as the compilation and `taken` do.
class GraphView {
 public:
  // `taken` starts empty, and records which nodes the parts have.
  GraphView(KrCompilation* compilation, std::vector<bool>& taken)
      : compilation_(compilation), taken_(&taken) {}

  int32_t num_nodes() const { return compilation_->num_nodes; }
  int32_t num_values() const { return compilation_->num_values; }
  // Whether a part may round otherwise than its nodes would.
  bool MayRound() const { return (compilation_->flags & KR_COMPILE_MAY_ROUND) != 0; }

  KrGraphNode NodeAt(int32_t index) const {
    KrGraphNode node = {.size = sizeof(node)};
    Check(compilation_->node(compilation_, index, &node));
    return node;
  }
  KrGraphValue ValueAt(int64_t number) const {
    KrGraphValue value = {.size = sizeof(value)};
    Check(compilation_->value(compilation_, static_cast<int32_t>(number), &value));
    return value;
  }

  // Whether the node at `index` is offered, and in no part yet.
  bool IsFree(int32_t index, const KrGraphNode& node) const {
    return (node.flags & KR_NODE_OFFERED) != 0 && (taken_->empty() || !(*taken_)[index]);
  }
  void Take(const KrPartDef& part) const {
    Check(compilation_->take(compilation_, &part));
    taken_->resize(num_nodes());
    for (const int32_t index : std::span(part.nodes, part.num_nodes)) (*taken_)[index] = true;
  }
  void Keep(const KrKeptDef& kept) const { Check(compilation_->keep(compilation_, &kept)); }

 private:
  KrCompilation* compilation_;
  std::vector<bool>* taken_;
};

inline bool SameShape(const KrLayout& a, const KrLayout& b) {
  return std::equal(a.shape, a.shape + a.ndim, b.shape, b.shape + b.ndim);
}

// It saturates, since a graph may name sizes that no memory holds.
inline int64_t CountElements(const KrLayout& layout) {
  double count = 1;
  for (int i = 0; i < layout.ndim; ++i) {
    count = std::min(count * static_cast<double>(layout.shape[i]), 0x1p36);
  }
  return static_cast<int64_t>(count);
}

}  // namespace keyrail::fusion
