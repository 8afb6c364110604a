#include "plugins/graph/compile/offer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "plugins/graph/ir/fill.h"
#include "plugins/graph/passes/effects.h"

namespace keyrail::graph {
namespace {

constexpr double kMostElements = 0x1p40;

class Offer : public KrCompilation {
 public:
  explicit Offer(ConcreteGraph& concrete)
      : KrCompilation{sizeof(KrCompilation),
                      static_cast<int32_t>(concrete.graph().nodes.size()),
                      static_cast<int32_t>(concrete.graph().values.size()),
                      Entry<&Offer::DescribeNode, int32_t, KrGraphNode*>,
                      Entry<&Offer::DescribeValue, int32_t, KrGraphValue*>,
                      Entry<&Offer::Take, const KrPartDef*>,
                      concrete.graph().rewrite.may_round ? uint64_t{KR_COMPILE_MAY_ROUND} : 0,
                      Entry<&Offer::Keep, const KrKeptDef*>},
        concrete_(concrete),
        graph_(concrete.graph()),
        owners_(num_nodes, kNobody) {}

  void ShowTo(const KrDevice* device) {
    def_ = api->device_def(device->type);
    if (def_ == nullptr || def_->compile == nullptr) return;
    // The first node on a device that is not here will say why.
    if (KrError* absent = api->device_check(device)) return api->error_free(absent);
    if (!IsHost(device)) api->yield();
    device_ = device;
    const size_t earlier = parts_.size();
    has_dropped_part_ = false;
    KrError* failure = def_->compile(device, this);
    if (failure == nullptr) failure = Protect([&] { SettleKept(earlier); });
    proposed_.clear();
    if (failure == nullptr) return;
    const Error error(failure);
    if (error.code() != KR_ERROR_DECLINED) {
      Throw(api->error_new(
          error.code(), Concat(device->label, " cannot compile the graph: ", error.what()).c_str(),
          failure->payload));
    }
    for (; parts_.size() > earlier; parts_.pop_back()) Assign(parts_.back(), kNobody);
  }

  Taken Finish() { return {std::move(parts_), std::move(kept_)}; }

 private:
  template <auto kMethod, typename... Args>
  static KrError* Entry(KrCompilation* self, Args... args) {
    return Protect([&] { (static_cast<Offer*>(self)->*kMethod)(args...); });
  }

  void DescribeNode(int32_t index, KrGraphNode* out) {
    if (index < 0 || index >= num_nodes) Fail(KR_ERROR_VALUE, "the graph has no node ", index);
    Fill(out, concrete_.Describe(index, device_));
  }

  void DescribeValue(int32_t number, KrGraphValue* out) {
    if (number < 0 || number >= num_values) Fail(KR_ERROR_VALUE, "the graph has no value ", number);
    Fill(out, concrete_.DescribeValue(number, device_));
  }

  void Take(const KrPartDef* given) {
    if (given == nullptr || given->size < sizeof(KrPartDef)) {
      Fail(KR_ERROR_VALUE, "KrPartDef.size has to be its sizeof");
    }
    const KrPartDef& def = *given;
    Part part;
    if (def.destroy != nullptr) part.owner.reset(def.data, def.destroy);
    if (def.run == nullptr || def.nodes == nullptr || def.num_nodes <= 0) {
      Fail(KR_ERROR_VALUE, "a part needs `run` and at least one node");
    }
    part.device = device_;
    part.is_asynchronous = def_->stream_create != nullptr;
    part.in_place = (def.flags & KR_PART_IN_PLACE) != 0;
    part.name = def.name != nullptr ? def.name : "part";
    part.run = def.run;
    part.data = def.data;
    part.nodes.assign(def.nodes, def.nodes + def.num_nodes);
    CheckNodes(part);
    CheckSkippedNodes(part);
    // Dispatching such nodes gives the error that the program has to see.
    const auto agrees = [&](int32_t index) { return concrete_.AgreesWithRule(index, device_); };
    if (!std::ranges::all_of(part.nodes, agrees)) {
      has_dropped_part_ = true;
      return;
    }
    FindPorts(part);
    FindAliasingNodes(part);
    parts_.push_back(std::move(part));
    Assign(parts_.back(), static_cast<int32_t>(parts_.size() - 1));
  }

  void Keep(const KrKeptDef* given) {
    if (given == nullptr || given->size < sizeof(KrKeptDef)) {
      Fail(KR_ERROR_VALUE, "KrKeptDef.size has to be its sizeof");
    }
    const KrKeptDef& def = *given;
    KeptValue kept = {.id = def.value,
                      .nbytes = static_cast<int64_t>(def.nbytes),
                      .is_asynchronous = def_->stream_create != nullptr,
                      .restore = def.restore,
                      .data = def.data};
    if (def.destroy != nullptr) kept.owner.reset(def.data, def.destroy);
    const ValueId id = def.value;
    if (id < 0 || id >= num_values) Fail(KR_ERROR_VALUE, "the graph has no value ", id);
    if (def.restore == nullptr) RefuseToKeep(id, "it needs `restore`");
    if (def.nbytes > uint64_t{-KR_SIZE_MIN - 1}) RefuseToKeep(id, "`nbytes` is too large");
    if (concrete_.BaseOf(id) != id) RefuseToKeep(id, "it is not a base");
    if (concrete_.LastUseOfStorage(id) == num_nodes) RefuseToKeep(id, "it outlives the run");
    if (!proposed_.emplace(id, std::move(kept)).second) RefuseToKeep(id, "it is kept already");
  }

  template <typename... Why>
  [[noreturn]] static void RefuseToKeep(ValueId id, const Why&... why) {
    Fail(KR_ERROR_VALUE, "value ", id, " cannot be kept: ", why...);
  }

  // Checks the values that the device wants to keep against its parts, which start at `first`.
  void SettleKept(size_t first) {
    if (proposed_.empty()) return;
    if (has_dropped_part_) Fail(KR_ERROR_DECLINED, "a part that may use a kept value was dropped");
    const auto is_taken = [&](int32_t index) {
      return owners_[index] >= static_cast<int32_t>(first);
    };
    for (int32_t index = 0; index < num_nodes; ++index) {
      if (is_taken(index)) continue;
      const Node& node = graph_.nodes[index];
      const auto check = [&](ValueId id) {
        const ValueId base = concrete_.BaseOf(id);
        if (!proposed_.contains(base) || (HasTag(node.op, KR_OP_VIEW) && IsOffered(index))) return;
        RefuseToKeep(base, "node ", index, " (", node.op->name,
                     ") is in none of the device's parts");
      };
      ForEachReference(node.results, check);
      ForEachReference(node.args, check);
    }
    for (size_t i = first; i < parts_.size(); ++i) {
      for (Part::Port& input : parts_[i].inputs) MarkIfKept(parts_[i], input);
      for (Part::Port& result : parts_[i].results) MarkIfKept(parts_[i], result);
    }
    for (auto& [id, kept] : proposed_) kept_.push_back(std::move(kept));
  }

  void MarkIfKept(Part& part, Part::Port& port) {
    const auto kept = proposed_.find(concrete_.BaseOf(port.id));
    if (kept == proposed_.end()) return;
    part.uses_kept = true;
    port.kept_base = kept->first;
    const Tensor plain = NewTensor(device_, concrete_.LayoutOf(kept->first), KR_STORAGE_NO_DATA);
    port.kept_bytes = std::max(kept->second.nbytes, plain->storage->nbytes);
  }

  void Assign(const Part& part, int32_t owner) {
    for (const int32_t index : part.nodes) owners_[index] = owner;
  }

  bool IsOffered(int32_t index) {
    return (concrete_.Describe(index, device_).flags & KR_NODE_OFFERED) != 0;
  }

  bool IsMadeBy(const Part& part, ValueId id) const {
    return std::ranges::binary_search(part.nodes, graph_.values[id].producer);
  }

  void CheckNodes(Part& part) {
    int32_t previous = kNobody;
    for (const int32_t index : part.nodes) {
      if (index < 0 || index >= num_nodes) Fail(KR_ERROR_VALUE, "the graph has no node ", index);
      if (index <= previous) Fail(KR_ERROR_VALUE, "node ", index, " follows node ", previous);
      if (!IsOffered(index)) Fail(KR_ERROR_VALUE, "node ", index, " is not offered");
      if (owners_[index] != kNobody) Fail(KR_ERROR_VALUE, "node ", index, " is taken already");
      part.writes |= HasTag(graph_.nodes[index].op, KR_OP_MUTATES);
      previous = index;
    }
  }

  void CheckSkippedNodes(const Part& part) {
    for (size_t i = 1; i < part.nodes.size(); ++i) {
      for (int32_t index = part.nodes[i - 1] + 1; index < part.nodes[i]; ++index) {
        const Node& node = graph_.nodes[index];
        const auto refuse = [&](const char* why) {
          Fail(KR_ERROR_VALUE, "the part cannot skip node ", index, " (", node.op->name,
               "): ", why);
        };
        if (part.writes || HasTag(node.op, KR_OP_MUTATES)) refuse("one of the two writes");
        if (!IsOffered(index)) refuse("it is not offered");
        ForEachReference(node.args, [&](ValueId id) {
          if (IsMadeBy(part, id)) refuse("it uses a value of the part's");
        });
      }
    }
  }

  void FindPorts(Part& part) {
    std::unordered_set<ValueId> seen;
    double elements = 0;
    for (const int32_t index : part.nodes) {
      const Node& node = graph_.nodes[index];
      ForEachReference(node.args, [&](ValueId id) {
        if (IsMadeBy(part, id) || !seen.insert(id).second) return;
        part.inputs.push_back({id, concrete_.LayoutOf(id), graph_.values[id].device});
      });
      if (HasTag(node.op, KR_OP_VIEW)) continue;
      ForEachReference(node.results, [&](ValueId id) {
        const KrLayout layout = concrete_.LayoutOf(id);
        double count = 1;
        for (int i = 0; i < layout.ndim; ++i) {
          count = std::min(count * static_cast<double>(layout.shape[i]), kMostElements);
        }
        elements += count;
        if (concrete_.BaseOf(id) == id && concrete_.LastUseOfStorage(id) > part.nodes.back()) {
          part.results.push_back({id, layout, device_});
        }
      });
    }
    part.elements = static_cast<int64_t>(std::min(elements, kMostElements));
  }

  // Backwards, since one that is needed needs those that lead to it.
  void FindAliasingNodes(Part& part) {
    const int32_t last = part.nodes.back();
    std::unordered_set<ValueId> needed;
    for (size_t i = part.nodes.size(); i-- > 0;) {
      const Node& node = graph_.nodes[part.nodes[i]];
      if (!HasTag(node.op, KR_OP_VIEW | KR_OP_MUTATES)) continue;
      bool kept = false;
      ForEachWrittenValue(node, [&](ValueId id) {
        if (IsMadeBy(part, concrete_.BaseOf(id)) && concrete_.LastUseOfStorage(id) <= last) return;
        needed.insert(id);
        kept = true;
      });
      if (HasTag(node.op, KR_OP_VIEW)) {
        ForEachReference(node.results, [&](ValueId id) {
          kept |= needed.contains(id) || concrete_.LastUseOf(id) > last;
        });
        if (kept) needed.insert(node.Aliased(0));
      }
      if (kept) part.aliasing_nodes.push_back(part.nodes[i]);
    }
    std::ranges::reverse(part.aliasing_nodes);
  }

  ConcreteGraph& concrete_;
  const Graph& graph_;
  const KrDevice* device_ = nullptr;
  const KrDeviceDef* def_ = nullptr;
  std::vector<int32_t> owners_;  // By node: the index of its part.
  std::deque<Part> parts_;
  std::vector<KeptValue> kept_;
  // Of the device that is compiling.
  std::unordered_map<ValueId, KeptValue> proposed_;
  bool has_dropped_part_ = false;
};

}  // namespace

Taken OfferToDevices(ConcreteGraph& concrete) {
  std::vector<const KrDevice*> devices;
  for (const ValueInfo& info : concrete.graph().values) {
    if (std::ranges::find(devices, info.device) == devices.end()) devices.push_back(info.device);
  }
  Offer offer(concrete);
  for (const KrDevice* device : devices) offer.ShowTo(device);
  return offer.Finish();
}

}  // namespace keyrail::graph
