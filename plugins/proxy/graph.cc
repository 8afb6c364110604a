#include "plugins/proxy/graph.h"

#include <algorithm>

namespace keyrail::proxy {

void Graph::PlanLifetimes() {
  std::vector<bool> needed(values.size());
  for (const ValueId output : outputs) needed[output] = true;
  std::vector<ValueId> dying;
  const auto note = [&](ValueId id) {
    if (!needed[id]) dying.push_back(id);
    needed[id] = true;
  };
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    dying.clear();
    ForEachReference(node->results, note);
    ForEachReference(node->args, note);
    const std::span<ValueId> last_uses = Allocate<ValueId>(dying.size());
    std::ranges::copy(dying, last_uses.begin());
    node->last_uses = last_uses;
  }
  // A call that failed may have captured a tensor that neither a node nor a guard needs.
  for (Source& source : sources) {
    const bool has_guards = source.uses_offset || source.same_as != kNobody;
    if (!needed[source.value] && !has_guards) source.tensor = nullptr;
  }
}

void Graph::Visit(KrVisitor visitor, void* context) const {
  for (const Source& source : sources) {
    if (source.tensor) visitor(AsObject(source.tensor.get()), context);
  }
  for (const Value& value : held) {
    if (value->tag == KR_OBJECT) visitor(value->as.object, context);
  }
}

}  // namespace keyrail::proxy
