#include "plugins/profile/labels.h"

#include "keyrail/sdk/call.h"
#include "keyrail/sdk/format.h"

namespace keyrail::profile {
namespace {

// The first few of any number of items, so that an event's size has a bound.
class ShortList {
 public:
  bool IsFull() const { return count_ > kMost; }
  template <typename Make>
  void Add(const Make& make) {
    if (IsFull()) return;
    text_ += Concat(count_ > 0 ? ", " : "", count_ < kMost ? make() : "...");
    ++count_;
  }
  const std::string& text() const { return text_; }

 private:
  static constexpr int kMost = 8;
  std::string text_;
  int count_ = 0;
};

}  // namespace

std::string LabelOf(const KrActivity& activity) {
  if (activity.to != nullptr && activity.from != nullptr) {
    return Concat(activity.from->label, " to ", activity.to->label);
  }
  const KrWatchedPart* part = activity.part;
  if (part == nullptr) return activity.name;
  // Compilers give most of their parts the same name.
  ShortList operators;
  for (int32_t i = 0; i < part->num_nodes && !operators.IsFull(); ++i) {
    KrGraphNode node = {.size = sizeof(node)};
    Check(part->node(part, i, &node));
    if (!HasTag(node.op, KR_OP_VIEW)) operators.Add([&] { return std::string(node.op->name); });
  }
  return Concat(activity.name, "(", operators.text(), ")");
}

std::string OperandsOf(const KrActivity& activity) {
  ShortList types;
  const auto add = [&](const KrTensor* tensor) {
    types.Add([&] { return FormatType(DTypeOf(tensor), ShapeOf(tensor)); });
  };
  if (activity.call != nullptr) ForEachTensor(ArgsOf(*activity.call, activity.args), add);
  for (int32_t i = 0; activity.part != nullptr && i < activity.part->num_inputs; ++i) {
    add(activity.part->tensors[activity.part->inputs[i]]);
  }
  return types.text();
}

}  // namespace keyrail::profile
