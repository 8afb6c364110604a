#include "plugins/graph/compile/watched_part.h"

#include <algorithm>
#include <memory_resource>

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
    plain = [](const KrWatchedPart* self, int32_t number, KrTensor** out) {
      return Protect(
          [&] { *out = static_cast<const WatchedPart*>(self)->PlainForm(number).Release(); });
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

  Tensor PlainForm(int32_t number) const {
    const auto index = std::ranges::find(numbers_, number) - numbers_.begin();
    if (index == std::ssize(numbers_)) {
      Fail(KR_ERROR_VALUE, "value ", number, " is not an input or a result of the part");
    }
    const Part::Port& port =
        index < num_inputs ? part_.inputs[index] : part_.results[index - num_inputs];
    KrTensor* tensor = tensors[number];
    if (!port.is_kept() || tensor->numel == 0) return Tensor::Share(tensor);
    const KrTensor* base = tensors[port.kept_base];
    const Tensor whole =
        std::ranges::find(around_.kept, port.kept_base, &KeptValue::id)->PlainCopy(base);
    KrLayout layout = tensor->layout;
    layout.offset = (layout.offset * tensor->itemsize - base->layout.offset * base->itemsize) /
                    tensor->itemsize;
    return NewView(whole.get(), layout);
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
