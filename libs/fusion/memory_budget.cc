#include "libs/fusion/memory_budget.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "libs/fusion/in_place.h"

namespace keyrail::fusion {
namespace {

// Whether the executor is likely to let a scatter write to its base, which dies there.
bool TakesOverItsBase(GraphView graph, int32_t index) {
  const KrGraphNode node = graph.NodeAt(index);
  const KrSchema& schema = *node.op->schema;
  const bool scatters = std::string_view(node.op->name).ends_with("_scatter") ||
                        (schema.form == KR_FORM_PURE && HasTag(schema.origin, KR_OP_MUTATES));
  return scatters && node.args != nullptr && node.args[0].tag == KR_GRAPH_VALUE &&
         graph.ValueAt(node.args[0].as.i).last_use == index;
}

}  // namespace

MemoryBudget::MemoryBudget(GraphView graph, const KrDevice* device)
    : graph_(graph), in_use_(graph.num_nodes() + 2) {
  for (int32_t number = 0; number < graph.num_values(); ++number) {
    const KrGraphValue value = graph.ValueAt(number);
    if (value.producer < 0 || value.base != number || value.device != device) continue;
    const int64_t bytes = BytesOf(number);
    in_use_[value.producer + (TakesOverItsBase(graph, value.producer) ? 1 : 0)] += bytes;
    in_use_[value.last_use + 1] -= bytes;
  }
  std::partial_sum(in_use_.begin(), in_use_.end(), in_use_.begin());
  peak_ = std::ranges::max(in_use_);
  ceilings_ = in_use_;
}

int64_t MemoryBudget::BytesOf(int32_t number) const {
  const KrLayout layout = graph_.ValueAt(number).layout;
  return layout.shape != nullptr ? CountElements(layout) * ItemSize(layout.dtype) : 0;
}

int32_t MemoryBudget::DeathOf(const KrGraphValue& value) const {
  const auto held = held_until_.find(value.base);
  return held != held_until_.end() ? held->second : value.last_use;
}

bool MemoryBudget::Admit(const Group& group, std::span<const int32_t> wanted,
                         int64_t working_bytes) {
  const int32_t first = group.nodes.front();
  const int32_t last = group.nodes.back();
  std::map<int32_t, KrGraphValue> dying;  // The inputs that end here, by base.
  std::map<int32_t, int32_t> read_as;     // A storage that two inputs share cannot be written over.
  std::vector<int32_t> shared(wanted.begin(), wanted.end());
  const auto note_input = [&](int32_t number) {
    const KrGraphValue value = graph_.ValueAt(number);
    if (DeathOf(value) > last) return;
    dying.emplace(value.base, value);
    if (read_as.emplace(value.base, number).first->second != number) shared.push_back(number);
  };
  for (const Stage& stage : group.stages) {
    for (const Access& access : stage.operands) {
      if (access.source == kNoStage) note_input(access.value);
    }
    for (const Argument& parameter : stage.operation->parameters) note_input(parameter.value);
  }
  // At first, how much the change at each node differs from that at the one before.
  std::vector<int64_t> changes(last - first + 2);
  const auto add = [&](int32_t from, int32_t to, int64_t bytes) {
    changes[from - first] += bytes;
    changes[to - first + 1] -= bytes;
  };
  for (const auto& [base, value] : dying) add(DeathOf(value) + 1, last, BytesOf(base));
  add(last, last, working_bytes);
  auto donors = dying;
  if (!group.is_in_place) donors.clear();
  for (const int32_t number : shared) donors.erase(graph_.ValueAt(number).base);
  for (const Stage& stage : group.stages) {
    const Operation& operation = *stage.operation;
    const int64_t bytes = BytesOf(operation.result);
    add(operation.node, std::min(operation.last_use, last), -bytes);
    if (!stage.is_stored) continue;
    const auto donor = std::ranges::find_if(donors, [&](const auto& entry) {
      const KrLayout& input = entry.second.layout;
      return LieAlike(input, operation.layout) && input.offset == 0 &&
             BytesOf(entry.first) == bytes;
    });
    if (donor != donors.end()) {
      donors.erase(donor);
    } else if (group.stages.size() == 1 && operation.kind == Operation::Kind::kMap) {
      return false;
    } else {
      add(last, last, bytes);
    }
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  for (int32_t node = first; node <= last; ++node) {
    if (in_use_[node] + changes[node - first] > ceilings_[node]) return false;
  }
  for (int32_t node = first; node <= last; ++node) in_use_[node] += changes[node - first];
  for (const auto& [base, value] : dying) held_until_[base] = last;
  return true;
}

}  // namespace keyrail::fusion
