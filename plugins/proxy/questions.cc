#include "plugins/proxy/questions.h"

#include <algorithm>

#include "keyrail/sdk/format.h"
#include "libs/contracts/fake.h"
#include "plugins/graph/ir/placement.h"
#include "plugins/proxy/free_strides.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

template <typename Target>
bool IsKnown(Target* target, const KrObject* trace) {
  return GetAttachment(target, trace)->tag != KR_NONE;
}

}  // namespace

void Questions::NoteLayout(KrObject* trace, KrObject* fake_mode, KrTensor* tensor) {
  if (IsKnown(tensor, trace)) return;
  Tensor original = Tensor::Share(tensor);
  if (fake_mode != nullptr && !HasData(tensor)) {
    original = contracts::kOriginal(fake_mode, tensor).value_or(original);
  }
  if (!HasData(original.get())) return;

  const std::lock_guard lock(mutex_);
  auto found = stranger_index_.find(original.get());
  if (found == stranger_index_.end()) {
    strangers_.push_back({WeakRef(original.get()),
                          {},
                          NewTensor(original->device, original->layout, KR_STORAGE_NO_DATA),
                          (original->flags & KR_TENSOR_READ_ONLY) != 0});
    found = stranger_index_.try_emplace(original.get(), strangers_.size() - 1).first;
  }
  if (tensor != original.get()) strangers_[found->second].twin_storage = WeakRef(tensor->storage);
}

Questions::Subject Questions::SubjectOf(KrObject* trace, KrTensor* tensor) {
  const Value id = GetAttachment(tensor, trace);
  return {id->tag == KR_INT ? static_cast<ValueId>(id->as.i) : kNobody, WeakRef(tensor->storage)};
}

void Questions::NoteStrides(KrObject* trace, KrTensor* tensor) {
  if (!MayHaveFreeStrides(tensor)) return;
  const std::lock_guard lock(mutex_);
  strides_.push_back(SubjectOf(trace, tensor));
}

void Questions::NoteReadOnly(KrObject* trace, KrTensor* tensor) {
  const std::lock_guard lock(mutex_);
  read_only_.push_back(SubjectOf(trace, tensor));
}

void Questions::NoteSharing(KrObject* trace, KrTensor* a, KrTensor* b) {
  const std::lock_guard lock(mutex_);
  sharing_.emplace_back(SubjectOf(trace, a), SubjectOf(trace, b));
  // Memory outlives an import that was made just for the question. Functional mode would take a
  // view that is kept for a result.
  for (KrTensor* tensor : {a, b}) {
    if ((tensor->storage->flags & KR_STORAGE_IMPORTED) != 0 && !keys::kFunctional.top()) {
      kept_.push_back(Tensor::Share(tensor));
    }
  }
}

class Questions::Answerer {
 public:
  Answerer(Graph& graph, std::span<const Origin> origins)
      : graph_(graph), facts_(graph.sources.size()) {
    for (int32_t i = 0; i < std::ssize(origins); ++i) {
      const Source& source = graph.sources[i];
      if (!source.IsGuarded() || source.same_as != kNobody) continue;
      const KrTensor* found = origins[i].as_found.get();
      const KrTensor* original = origins[i].original.get();
      if (source.tensor) captured_.insert(original);
      // Only a real trace changes the program's tensor.
      Add(i, found, (found->flags & KR_TENSOR_READ_ONLY) != 0,
          HasData(found) ? found->storage : original->storage, found->storage);
    }
  }

  void AddStranger(const Stranger& stranger, Tensor tensor) {
    if (captured_.contains(tensor.get())) return;
    const auto index = static_cast<int32_t>(graph_.sources.size());
    const KrTensor* found = stranger.as_found.get();
    Source source = {Source::Kind::kCaptured, graph_.AddValue(found->layout, found->device)};
    source.name = Concat("c", index - graph_.num_inputs);
    source.label = "the captured tensor " + source.name;
    source.storage_bytes = tensor->storage->nbytes;
    facts_.emplace_back();
    Add(index, found, stranger.read_only, tensor->storage, stranger.twin_storage.address());
    source.tensor = std::move(tensor);
    graph_.sources.push_back(std::move(source));
  }

  // A result's free strides follow from those of whatever it was computed from.
  void GuardStrides(std::span<const Subject> subjects) {
    if (subjects.empty()) return;
    std::vector<bool> matters(graph_.values.size());
    bool all_matter = false;
    for (const Subject& subject : subjects) {
      const std::vector<int32_t> sources = SourcesOf(subject);
      for (const int32_t i : sources) matters[graph_.sources[i].value] = true;
      if (subject.value != kNobody) matters[subject.value] = true;
      all_matter |= subject.value == kNobody && sources.empty();
    }
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      bool is_ancestor = false;
      ForEachReference(node->results, [&](ValueId id) { is_ancestor |= matters[id]; });
      if (is_ancestor) ForEachReference(node->args, [&](ValueId id) { matters[id] = true; });
    }
    for (size_t i = 0; i < facts_.size(); ++i) {
      Source& source = graph_.sources[i];
      source.exact_strides = (all_matter || matters[source.value]) && facts_[i].has_free_strides;
    }
  }

  void GuardReadOnly(const Subject& subject) {
    for (const int32_t i : SourcesOf(subject)) graph_.sources[i].read_only = facts_[i].read_only;
  }

  void GuardSharing(const Subject& a, const Subject& b) {
    const std::vector<int32_t> others = SourcesOf(b);
    for (const int32_t i : SourcesOf(a)) {
      for (const int32_t j : others) {
        const auto [first, second] = std::minmax(i, j);
        if (i == j || !pairs_.insert((int64_t{first} << 32) | second).second) continue;
        graph_.premises.sharings.push_back(
            {first, second, StoragesMeet(facts_[i].storage, facts_[j].storage)});
      }
    }
  }

 private:
  struct Facts {
    const KrStorage* storage = nullptr;
    bool read_only = false;
    bool has_free_strides = false;
  };

  void Add(int32_t index, const KrTensor* found, bool read_only, const KrStorage* storage,
           const KrStorage* twin_storage) {
    facts_[index] = {storage, read_only, MayHaveFreeStrides(found)};
    on_storage_[storage].push_back(index);
    if (twin_storage != nullptr && twin_storage != storage) {
      on_storage_[twin_storage].push_back(index);
    }
  }

  // Those that it may be a view of.
  std::vector<int32_t> SourcesOf(const Subject& subject) const {
    if (subject.value == kNobody) {
      const auto found = on_storage_.find(subject.storage.address());
      return found != on_storage_.end() ? found->second : std::vector<int32_t>();
    }
    const int32_t source = graph_.values[subject.value].source;
    if (source == kNobody || facts_[source].storage == nullptr) return {};
    return {source};
  }

  Graph& graph_;
  std::vector<Facts> facts_;  // For each source.
  HashSet<const KrTensor*> captured_;
  HashMap<const KrStorage*, std::vector<int32_t>> on_storage_;
  HashSet<int64_t> pairs_;
};

void Questions::Answer(KrObject* trace, Graph& graph, std::span<const Origin> origins) {
  const std::lock_guard lock(mutex_);
  if (strangers_.empty() && strides_.empty() && read_only_.empty() && sharing_.empty()) return;
  Answerer answerer(graph, origins);
  for (const Stranger& stranger : strangers_) {
    Tensor tensor = stranger.tensor.Lock();
    // What functional mode made has become known since, if it is still alive.
    if (!tensor || IsKnown(tensor.get(), trace) || IsKnown(tensor->storage, trace)) continue;
    answerer.AddStranger(stranger, std::move(tensor));
  }
  answerer.GuardStrides(strides_);
  for (const Subject& subject : read_only_) answerer.GuardReadOnly(subject);
  for (const auto& [a, b] : sharing_) answerer.GuardSharing(a, b);
  stranger_index_ = {};
  strangers_.clear();
  strides_.clear();
  read_only_.clear();
  sharing_.clear();
  kept_.clear();
}

// ---- The trace's side

void Trace::NoteLayout(KrTensor* tensor) {
  questions_.NoteLayout(self(), fake_mode_.get(), tensor);
}

void Trace::NoteStrides(KrTensor* tensor) {
  NoteLayout(tensor);
  NoteExposed(tensor);
  questions_.NoteStrides(self(), tensor);
  // With the lock taken, it is a subclass that answers the trace, and not the function, that asks.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !graph_ || HasData(tensor)) return;
  free_strides_.Settle(graph(), symbols_, tensor, AttachedValue(tensor, self()));
}

void Trace::NoteReadOnly(KrTensor* tensor) {
  NoteLayout(tensor);
  NoteExposed(tensor);
  questions_.NoteReadOnly(self(), tensor);
}

void Trace::NoteSharing(KrTensor* a, KrTensor* b) {
  NoteLayout(a);
  NoteLayout(b);
  NoteExposed(a);
  NoteExposed(b);
  questions_.NoteSharing(self(), a, b);
}

void Trace::NoteOptionalCopy(KrTensor* original, KrTensor* copy) {
  optional_copies_.Add(original, copy, !Contiguity(original));
  // Of the modes that hand the program storages of their own, only this one tells of their uses.
  if (AttachedValue(copy->storage, self()) == kNobody && keys::kFunctional.top() == nullptr) {
    NoteExposed(copy);
  }
}

void Trace::NoteDefaultDevice() {
  if (api->device_default() == default_device_) uses_default_device_ = true;
}

void Trace::Inherit(const Graph& inner, std::span<const KrValue> inputs) {
  if (inputs.size() != inner.inputs.size()) return;  // The guards will say so.
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inner.inputs[i].tag != kReference) continue;
    if (inputs[i].tag != KR_TENSOR) return;
    tensors.push_back(Tensor::Share(inputs[i].as.tensor));
  }
  for (size_t i = 0; i < inner.sources.size(); ++i) {
    const Source& source = inner.sources[i];
    if (i == tensors.size())
      tensors.push_back(source.tensor ? source.tensor : source.watched.Lock());
    if (!tensors[i] || source.kind == Source::Kind::kLiteral) continue;
    NoteLayout(tensors[i].get());
    if (source.exact_strides) NoteStrides(tensors[i].get());
    if (source.read_only) NoteReadOnly(tensors[i].get());
  }
  for (const Sharing& sharing : inner.premises.sharings) {
    NoteSharing(tensors[sharing.first].get(), tensors[sharing.second].get());
  }
  if (inner.default_device != nullptr) NoteDefaultDevice();
  if (inner.premises.is_opaque) ran_opaque_graph_ = true;
  if (inner.premises.autocast_matters.value_or(false)) autocast_matters_ = true;
}

}  // namespace keyrail::proxy
