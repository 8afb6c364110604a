#include "conformance/graphs/parts.h"

#include "keyrail/sdk/format.h"

namespace keyrail::conformance {
namespace {

// Spells out a part's nodes.
class PartListing {
 public:
  explicit PartListing(const KrWatchedPart& part)
      : part_(part), unseen_inputs_(part.inputs, part.inputs + part.num_inputs) {
    for (int32_t index = 0; index < part.num_nodes; ++index) {
      KrGraphNode node = {.size = sizeof(node)};
      Check(part.node(&part, index, &node));
      const KrSchema& schema = *node.op->schema;
      size_t count = schema.num_args;
      while (count > 0 && (schema.args[count - 1].flags & KR_PARAM_DEFAULT) != 0 &&
             Identical(node.args[count - 1], schema.args[count - 1].default_value)) {
        --count;
      }
      const std::string made = Terms({node.results, static_cast<size_t>(schema.num_results)});
      text_ += Concat(index > 0 ? "; " : "", made, " = ", node.op->name, "(",
                      Terms({node.args, count}), ")");
      operators_.insert(node.op);
    }
  }

  const std::string& text() const { return text_; }
  const std::set<const KrOp*>& operators() const { return operators_; }

 private:
  std::string Terms(std::span<const KrValue> terms) {
    std::string list;
    for (const KrValue& term : terms) {
      list += list.empty() ? "" : ", ";
      list += term.tag == KR_GRAPH_VALUE ? Name(static_cast<int32_t>(term.as.i))
              : term.tag == KR_LIST      ? "[" + Terms(ItemsOf(term)) + "]"
                                         : FormatValue(term);
    }
    return list;
  }

  // An input has its layout where it first appears.
  std::string Name(int32_t number) {
    if (unseen_inputs_.erase(number) == 0) return Concat("v", number);
    const KrTensor* x = part_.tensors[number];
    return Concat("v", number, ": ", FormatType(DTypeOf(x), ShapeOf(x)),
                  IsContiguous(x) ? "" : Concat(" strides ", StridesOf(x)));
  }

  const KrWatchedPart& part_;
  std::set<int32_t> unseen_inputs_;
  std::string text_;
  std::set<const KrOp*> operators_;
};

std::vector<KrTensor*> TensorsAt(const KrWatchedPart& part, const int32_t* numbers, int32_t count) {
  std::vector<KrTensor*> tensors(count);
  for (int32_t i = 0; i < count; ++i) tensors[i] = part.tensors[numbers[i]];
  return tensors;
}

}  // namespace

PartWatcher::PartWatcher(const KrDevice* device, std::string graph, size_t allowed,
                         Position& position)
    : device_(device),
      graph_(std::move(graph)),
      allowed_(allowed),
      position_(position),
      guards_("proxy::run"_op.get(), no_kernels_, position) {
  const auto watch = [](void* data, const KrActivity* activity) {
    auto& self = *static_cast<PartWatcher*>(data);
    const bool is_part = activity->kind == KR_ACTIVITY_PART && activity->device == self.device_;
    return is_part ? Protect([&] { self.Run(*activity); }) : activity->perform(activity);
  };
  const KrWatcherDef def = {.size = sizeof(def), .watch = watch, .data = this};
  Check(api->watcher_add(nullptr, &def, &registration_));
}

void PartWatcher::Run(const KrActivity& activity) {
  if (ran_.size() == allowed_) Fail(KR_ERROR_DECLINED, "the kit is looking for a wrong part");
  const KrWatchedPart& part = *activity.part;
  const PartListing listing(part);
  const std::string name = Concat("the part '", activity.name, "'");
  const std::string text = Concat(name, " of ", graph_, ": ", listing.text());
  position_.call.Set(text);
  position_.stage.Set("in " + name);
  KrError* error = Protect([&] {
    guards_.RunGuarded(name, TensorsAt(part, part.inputs, part.num_inputs),
                       TensorsAt(part, part.results, part.num_results),
                       [&] { return activity.perform(&activity); });
  });
  position_.stage.Set("after " + name);
  if (error == nullptr || error->code != KR_ERROR_DECLINED) {
    ran_.push_back(text);
    operators_.insert(listing.operators().begin(), listing.operators().end());
  }
  Check(error);
}

}  // namespace keyrail::conformance
