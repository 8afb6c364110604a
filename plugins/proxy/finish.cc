// The end of a trace: its outputs, its guards, and the reasons to refuse it.
#include <algorithm>

#include "keyrail/sdk/format.h"
#include "libs/contracts/autograd.h"
#include "libs/contracts/fake.h"
#include "plugins/graph/ir/placement.h"
#include "plugins/proxy/trace.h"

namespace keyrail::proxy {
namespace {

// A captured tensor that only the graph still holds was not simply there before the call.
void RefuseTemporaries(const Graph& graph) {
  std::vector<bool> returned(graph.sources.size());
  ForEachReference(graph.outputs, [&](ValueId output) {
    if (graph.values[output].source != kNobody) returned[graph.values[output].source] = true;
  });
  for (size_t i = 0; i < graph.sources.size(); ++i) {
    const Source& source = graph.sources[i];
    const KrTensor* tensor = source.kind == Source::Kind::kCaptured ? source.tensor.get() : nullptr;
    if (tensor == nullptr || kr_use_count(&tensor->object) > 1 ||
        kr_use_count(&tensor->storage->object) > 1) {
      continue;
    }
    if ((tensor->storage->flags & KR_STORAGE_IMPORTED) == 0) {
      Fail(KR_ERROR_RUNTIME, "the function used ", FormatValue(Borrow(tensor)),
           ", which no traced call made and nothing holds now: it came from another thread, or "
           "from Python state that the function replaced; update such state in place");
    }
    // Nothing here can tell whether each call would import new memory or the same.
    if (source.written || returned[i]) {
      Fail(KR_ERROR_RUNTIME, "the function ", source.written ? "wrote to " : "returned ",
           FormatValue(Borrow(tensor)),
           ", whose memory it imported itself; import it outside the function, or use a copy");
    }
  }
}

}  // namespace

bool Trace::IsResult(KrTensor* tensor) {
  const std::lock_guard lock(mutex_);
  const ValueId id = AttachedValue(tensor, self());
  if (id == kNobody) return false;
  const int32_t source = graph().values[id].source;
  return source == kNobody || origins_[source].original.get() != tensor;
}

void Trace::SetOutputs(std::span<const KrValue> outputs) {
  const std::lock_guard lock(mutex_);
  std::vector<KrValue> terms;
  for (const KrValue& output : outputs) {
    if (output.tag != KR_TENSOR && !IsSymbolic(output) &&
        (output.tag < KR_BOOL || output.tag > KR_FLOAT)) {
      Fail(KR_ERROR_TYPE, "an output is a tensor or a real number, not ", FormatValue(output));
    }
    terms.push_back(OperandTerm(nullptr, output));
  }
  graph().outputs = std::move(terms);
  NoteHistories(outputs);
  KeepOutputsApart(outputs);
  // The pieces of an operator do not show whether autocast would have cast it.
  const auto is_float32 = [](const ValueInfo& x) { return x.layout.dtype == KR_DTYPE_FLOAT32; };
  if (keys::kDecompose.top() != nullptr && std::ranges::any_of(graph().values, is_float32)) {
    autocast_matters_ = true;
  }
}

void Trace::KeepOutputsApart(std::span<const KrValue> outputs) {
  std::vector<const KrStorage*> visible;
  for (const Origin& origin : origins_) {
    const KrStorage* storage = origin.as_found->storage;
    visible.push_back(storage);
    // A write may reach the memory through another import of it, which is another storage.
    const auto is_other_import = [&](const Origin& other) {
      return other.as_found->storage != storage &&
             StoragesMeet(other.original->storage, origin.original->storage);
    };
    if (optional_copies_.Involves(storage) && std::ranges::any_of(origins_, is_other_import)) {
      optional_copies_.Expose(storage);
    }
  }
  ForEachTensor(outputs, [&](const KrTensor* x) { visible.push_back(x->storage); });
  optional_copies_.KeepApart(visible);
}

// In case the graph turns out to be opaque, when these tensors will be gone.
void Trace::NoteHistories(std::span<const KrValue> outputs) {
  std::vector<bool>& noted = graph().premises.histories.outputs;
  noted.clear();
  ForEachTensor(outputs, [&](const KrTensor* x) { noted.push_back(contracts::IsRecorded(x)); });
  for (Origin& origin : origins_) {
    const Tensor x = origin.seen.Lock();
    origin.has_history = !x || (((x->keys | x->storage->keys) & keys::kAutograd.mask()) != 0 &&
                                !contracts::kIsLeaf(x.get()));
  }
}

void Trace::RecordHistories() {
  Graph& g = graph();
  Histories& histories = g.premises.histories;
  if (!g.premises.is_opaque) {
    histories = {};
    return;
  }
  for (size_t i = 0; i < origins_.size(); ++i) {
    const Source& source = g.sources[i];
    const Origin& origin = origins_[i];
    histories.sources.push_back(source.kind == Source::Kind::kInput
                                    ? origin.had_history
                                    : contracts::IsRecorded(origin.original.get()));
    histories.writes |= (source.written || source.relaid) && origin.has_history;
  }
}

void Trace::AssumeGuards() {
  if (graph().variables.empty()) return;
  if (!fake_mode_) Fail(KR_ERROR_RUNTIME, "a trace with symbols has to begin in their fake mode");
  const Value guards = contracts::kSymbolGuards(fake_mode_.get(), 0);
  for (const KrValue& guard : ItemsOf(*guards)) symbols_.Assume(guard);
}

void Trace::RecordPlacements() {
  Graph& g = graph();
  std::vector<Footprint> footprints(g.sources.size());
  // Of the tensors that the function only asked about, a run looks at these like any other.
  for (const Sharing& sharing : g.premises.sharings) {
    for (const size_t i : {sharing.first, sharing.second}) {
      if (i < origins_.size()) continue;
      const Tensor& tensor = g.sources[i].tensor;
      footprints[i] = Footprint(
          (fake_mode_ ? contracts::kTwin(fake_mode_.get(), tensor.get()) : tensor).get(), false);
    }
  }
  for (size_t i = 0; i < origins_.size(); ++i) {
    const Source& source = g.sources[i];
    if (!source.IsGuarded() || source.same_as != kNobody) continue;
    footprints[i] = Footprint(origins_[i].as_found.get(), source.uses_offset);
    // The storage may have grown since.
    if (source.uses_offset) footprints[i].end = footprints[i].begin + origins_[i].storage_bytes;
  }
  const PerSource<Placement> placements = Place(footprints);
  // Sharing memory that nobody writes to makes no difference, unless one is read through another.
  std::vector<bool> group_matters(g.sources.size());
  for (size_t i = 0; i < g.sources.size(); ++i) {
    if (placements[i].leader != kNobody && (g.sources[i].written || g.sources[i].uses_offset)) {
      group_matters[placements[i].leader] = true;
    }
  }
  for (size_t i = 0; i < g.sources.size(); ++i) {
    const int32_t leader = placements[i].leader;
    if (leader != kNobody && group_matters[leader]) g.sources[i].placement = placements[i];
  }
}

// A stand-in and a twin of one tensor are two fakes, so only one of them took the new layout.
void Trace::RefuseSplitLayouts() {
  const Graph& g = graph();
  for (int32_t input = 0; input < g.num_inputs; ++input) {
    if (!g.sources[input].relaid) continue;
    for (const Source& captured : g.sources) {
      if (captured.tensor.get() == origins_[input].original.get() && captured.same_as == kNobody) {
        Fail(KR_ERROR_RUNTIME, "cannot trace a change to the layout of ", g.sources[input].label,
             ", which the function has also captured");
      }
    }
  }
}

void Trace::Detach() {
  for (const Origin& origin : origins_) {
    const KrValue none = kr_none();
    api->error_free(api->attachment_set(AsObject(origin.original.get()), self(), &none));
  }
  origins_.clear();
  watch_ = {};
  fake_mode_ = nullptr;
}

Object Trace::Finish() {
  const std::lock_guard lock(mutex_);
  Graph& g = graph();
  if (!data_error_.empty()) {
    Fail(KR_ERROR_DATA_DEPENDENT, "the function caught an error that depends on data, so a graph ",
         "would be wrong for other data: ", data_error_);
  }
  watch_.Finish();
  AssumeGuards();
  questions_.Answer(self(), g, origins_);
  if (uses_default_device_) g.default_device = default_device_;
  g.premises.is_opaque = is_opaque_ || ran_opaque_graph_;
  if (autocast_matters_) g.premises.autocast_matters = true;
  g.Seal();
  RecordHistories();
  RecordPlacements();
  RefuseSplitLayouts();
  Detach();
  RefuseTemporaries(g);
  return std::move(graph_);
}

}  // namespace keyrail::proxy
