// One instance of the proxy key: records the calls that pass through it.
//
// A traced tensor carries the number of its present value as an attachment, and so does the storage
// of one that the trace saw being made. The trace holds neither alive.
//
// inputs.cc declares the inputs, trace.cc records calls, questions.cc takes what the function asks
// without a call, and finish.cc makes the graph.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/free_strides.h"
#include "plugins/proxy/graph_names.h"
#include "plugins/proxy/optional_copies.h"
#include "plugins/proxy/questions.h"
#include "plugins/proxy/symbols.h"
#include "plugins/proxy/watch.h"

namespace keyrail::proxy {

// The value that a trace knows a tensor or a storage by, or kNobody.
template <typename Target>
ValueId AttachedValue(Target* target, const KrObject* trace) {
  const Value id = GetAttachment(target, trace);
  return id->tag == KR_INT ? static_cast<ValueId>(id->as.i) : kNobody;
}

class Trace {
 public:
  static constexpr char kTypeName[] = "trace";

  // `hidden_from` are the instances of the modes that are suspended while this trace really runs
  // the function. They would miss its writes, and could not tell where its results came from.
  explicit Trace(std::span<const KrValue> hidden_from);
  ~Trace();

  // The function receives `stand_in`: the tensor itself, or a fake in its place.
  void AddInput(KrTensor* tensor, KrTensor* stand_in, std::string_view label,
                bool is_weight = false);
  void AddInteger(const KrValue& variable, std::string_view label);
  // Says that the function may also reach this input otherwise, which no call would show.
  void Tie(KrTensor* input);
  // Whether a write that no call made is an error from now on. Gives the earlier setting.
  bool WatchWrites(bool on);
  void NoteVersion(const KrStorage* storage, int64_t change);
  void Record(const KrCall& call, const KrValue* args, KrValue* results);
  bool IsResult(KrTensor* tensor);
  void SetOutputs(std::span<const KrValue> outputs);
  // Gives the graph. The caller has dropped the function's results by now.
  Object Finish();

  // What the function asks without calling an operator. These take none of the trace's locks.
  void NoteLayout(KrTensor* tensor);
  void NoteStrides(KrTensor* tensor);
  void NoteReadOnly(KrTensor* tensor);
  void NoteSharing(KrTensor* a, KrTensor* b);
  void NoteOptionalCopy(KrTensor* original, KrTensor* copy);
  void NoteExposed(KrTensor* tensor) { optional_copies_.Expose(tensor->storage); }
  void NoteDefaultDevice();
  void SetOpaque(bool is_opaque) { is_opaque_ = is_opaque; }
  // The function is about to run this graph, and so asks all that its function did.
  void Inherit(const Graph& inner, std::span<const KrValue> inputs);
  // Calls `edit(Graph&)` on the graph so far.
  template <typename Edit>
  void Amend(const Edit& edit) {
    const std::lock_guard lock(mutex_);
    edit(graph());
  }

 private:
  Graph& graph();
  KrObject* self() { return ObjectOf(this); }

  ValueId Resolve(KrTensor* tensor);
  ValueId ResolveStranger(KrTensor* tensor);
  ValueId RecordAlias(KrTensor* alias, ValueId base);
  bool HasLayout(const KrTensor* tensor, const ValueInfo& info);
  ValueId AddValue(const KrTensor* tensor, int32_t source);
  Source& AddSource(Source::Kind kind, KrTensor* original, KrTensor* seen);
  void DeclareSizes(const KrTensor* example, const KrTensor* stand_in);
  void DeclareIfUnknown(const KrValue& value);
  void MarkStorage(KrStorage* storage, ValueId id);
  std::string UniqueName(std::string_view label);

  // `op` is null for an output.
  KrValue OperandTerm(const KrOp* op, const KrValue& value);
  std::span<const KrValue> MakeArguments(const KrOp* op, std::span<const KrValue> args);
  void AddNode(const KrOp* op, std::span<const KrValue> args, const KrValue* results);
  KrValue ResultTerm(const Node& node, int index, const KrValue& result);
  template <typename Visit>
  void ForEachSource(const KrValue& term, Visit&& visit);
  void RefuseHiddenWrites(const KrOp* op, std::span<const KrValue> args);
  void NoteWrites(const KrOp* op, const KrValue* args);

  std::span<const KrValue> SettleDevice(const KrOp* op, std::span<const KrValue> args);

  void NoteHistories(std::span<const KrValue> outputs);
  void KeepOutputsApart(std::span<const KrValue> outputs);
  void RecordHistories();
  void AssumeGuards();
  void RefuseSplitLayouts();
  void RecordPlacements();
  void Detach();

  std::mutex mutex_;  // Never held during a call to the keys below.
  Object graph_;      // Null once it is finished.
  SymbolTable symbols_;
  Object fake_mode_;  // The one that was on when the trace began.
  std::vector<Value> hidden_from_;
  std::vector<Origin> origins_;
  Watch watch_;
  Questions questions_;
  FreeStrides free_strides_;
  OptionalCopies optional_copies_;
  const KrDevice* const default_device_ = api->device_default();
  std::atomic<bool> uses_default_device_ = false;
  std::atomic<bool> is_opaque_ = false;
  std::atomic<bool> ran_opaque_graph_ = false;  // Which SetOpaque cannot undo.
  std::atomic<bool> autocast_matters_ = false;  // Even if the nodes do not show it.
  HashSet<std::string> names_;
  int32_t num_sizes_ = 0;
  int32_t num_unknowns_ = 0;
  std::string data_error_;  // The last error that a kernel raised and its rule would not have.
};

}  // namespace keyrail::proxy
