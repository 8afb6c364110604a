#include "plugins/cpu/fusion/shorten_chain.h"

#include <algorithm>
#include <optional>

namespace keyrail::cpu {
namespace {

using loops::ChainOp;
using loops::ChainOperand;
using loops::ChainStep;

bool SameOperand(const ChainStep& a, const ChainStep& b) {
  return a.operand() == b.operand() && a.index == b.index;
}

ChainStep WithOp(ChainOp op, const ChainStep& step) {
  return {ChainCode(op, step.operand()), step.index, step.row_stride};
}

// Whether a later step reads the saved block before another overwrites it.
bool IsReadAgain(const ChainStep& store, std::span<const ChainStep> later) {
  const auto next =
      std::ranges::find_if(later, [&](auto step) { return SameOperand(step, store); });
  return next != later.end() && next->op() != ChainOp::kStore;
}

// For `steps` that put the block away, make a product, and add it to the block or take it from it.
// Gives the two steps that do without the rest.
std::optional<std::pair<ChainStep, ChainStep>> AsOneSum(std::span<const ChainStep> steps) {
  using enum ChainOp;
  if (steps.size() < 4 || steps[0].op() != kStore || steps[1].op() != kLoad ||
      steps[2].op() != kMultiply || !SameOperand(steps[0], steps[3])) {
    return {};
  }
  ChainStep y = steps[1];
  ChainStep z = steps[2];
  if (y.operand() == ChainOperand::kRepeated || z.operand() == ChainOperand::kSaved)
    std::swap(y, z);
  if (z.operand() == ChainOperand::kSaved) return {};
  const bool scales = z.operand() == ChainOperand::kRepeated;
  if (steps[3].op() == kAdd) return {{WithOp(scales ? kAddScaled : kAddProduct, y), z}};
  if (steps[3].op() == kSubtractFrom && scales) return {{WithOp(kSubtractScaled, y), z}};
  return {};
}

}  // namespace

std::vector<ChainStep> ShortenChain(std::span<const ChainStep> steps) {
  std::vector<ChainStep> shorter;
  for (size_t i = 0; i < steps.size(); ++i) {
    const ChainStep& step = steps[i];
    if (const auto sum = AsOneSum(steps.subspan(i))) {
      if (step.operand() != ChainOperand::kSaved || SameOperand(step, sum->first) ||
          IsReadAgain(step, steps.subspan(i + 4))) {
        shorter.push_back(step);
      }
      shorter.insert(shorter.end(), {sum->first, sum->second});
      i += 3;
    } else if (step.code == ChainCode(ChainOp::kMultiply, ChainOperand::kRepeated) &&
               steps[i + 1].op() == ChainOp::kAdd) {
      shorter.insert(shorter.end(), {WithOp(ChainOp::kScaleAndAdd, steps[++i]), step});
    } else {
      shorter.push_back(step);
    }
  }
  return shorter;
}

}  // namespace keyrail::cpu
