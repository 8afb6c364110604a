#include "plugins/graph/compile/watched_part.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_map>

#include "keyrail/watch.h"
#include "plugins/graph/ir/fill.h"

namespace keyrail::graph {
namespace {

class WatchedPart : public KrWatchedPart {
 public:
  WatchedPart(const Part& part, const KrPartCall& call, const Surroundings& surroundings)
      : KrWatchedPart{.size = sizeof(KrWatchedPart)}, part_(part), around_(surroundings) {
    flags = around_.graph.rewrite.may_round ? uint64_t{KR_COMPILE_MAY_ROUND} : 0;
    num_nodes = static_cast<int32_t>(part.nodes.size());
    num_inputs = static_cast<int32_t>(part.inputs.size());
    num_results = static_cast<int32_t>(part.results.size());
    for (const auto* ports : {&part.inputs, &part.results}) {
      for (const Part::Port& port : *ports) numbers_.push_back(port.id);
    }
    inputs = numbers_.data();
    results = inputs + num_inputs;
    tensors = call.tensors;
    node = [](const KrWatchedPart* self, int32_t index, KrGraphNode* out) {
      return Protect([&] { Fill(out, static_cast<const WatchedPart*>(self)->Describe(index)); });
    };
    plain = [](const KrWatchedPart* self, const int32_t* numbers, int32_t count, KrValue* out) {
      return Protect([&] {
        *out = static_cast<const WatchedPart*>(self)->PlainForms(numbers, count).Release();
      });
    };
  }

 private:
  KrGraphNode Describe(int32_t index) const {
    if (index < 0 || index >= num_nodes) Fail(KR_ERROR_VALUE, "the part has no node ", index);
    const Node& found = around_.graph.nodes[part_.nodes[index]];
    return {sizeof(KrGraphNode),        found.op,        WithNumbers(found.args),
            WithNumbers(found.results), KR_NODE_OFFERED, 0};
  }

  const KrValue* WithNumbers(std::span<const KrValue> terms) const {
    KrValue* copies = std::pmr::polymorphic_allocator<KrValue>(&arena_).allocate(terms.size() + 1);
    std::ranges::transform(terms, copies, [&](const KrValue& term) {
      if (term.tag == kExpression) return around_.bindings.Evaluate(term);
      if (!IsOpen(term)) return term;
      const KrValue* items = WithNumbers(TermsIn(term));
      return term.tag == kOpenList ? kr_list(items, term.count) : kr_slice(items);
    });
    return copies;
  }

  Value PlainForms(const int32_t* numbers, int32_t count) const {
    if (count < 0) Fail(KR_ERROR_VALUE, "the count cannot be negative, and is ", count);
    std::unordered_map<ValueId, ValueId> kept_bases;
    for (const auto* ports : {&part_.inputs, &part_.results}) {
      for (const Part::Port& port : *ports) kept_bases[port.id] = port.kept_base;
    }
    std::unordered_map<ValueId, Tensor> restored;
    return Value::List(count, [&](size_t i) {
      const auto found = kept_bases.find(numbers[i]);
      if (found == kept_bases.end()) {
        Fail(KR_ERROR_VALUE, "value ", numbers[i], " is not an input or a result of the part");
      }
      const auto [number, kept_base] = *found;
      KrTensor* tensor = tensors[number];
      if (kept_base == kNobody || tensor->numel == 0) return Tensor::Share(tensor);
      const KrTensor* base = tensors[kept_base];
      Tensor& copy = restored[kept_base];
      if (!copy) copy = std::ranges::find(around_.kept, kept_base, &KeptValue::id)->PlainCopy(base);
      KrLayout layout = tensor->layout;
      layout.offset -= base->layout.offset * base->itemsize / tensor->itemsize;
      return NewView(copy.get(), layout);
    });
  }

  const Part& part_;
  const Surroundings& around_;
  std::vector<int32_t> numbers_;  // Of its inputs, and then of its results.
  mutable std::pmr::monotonic_buffer_resource arena_;
};

}  // namespace

KrError* RunWatched(const Part& part, const KrPartCall& call, KrStream* stream,
                    const Surroundings& surroundings) {
  const WatchedPart watched(part, call, surroundings);
  std::pair run(part.run, &call);
  const KrActivity activity = {.size = sizeof(activity),
                               .kind = KR_ACTIVITY_PART,
                               .name = part.name.c_str(),
                               .device = part.device,
                               .stream = stream,
                               .perform =
                                   [](const KrActivity* self) {
                                     const auto& [function, argument] =
                                         *static_cast<decltype(run)*>(self->data);
                                     return function(argument);
                                   },
                               .data = &run,
                               .part = &watched};
  return api->activity_run(&activity);
}

}  // namespace keyrail::graph
