#include "plugins/autograd/record.h"

#include "libs/overrides/overrides.h"
#include "plugins/autograd/decomposed.h"
#include "plugins/autograd/formulas/formula.h"
#include "plugins/autograd/reads.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

using Tensors = absl::InlinedVector<KrTensor*, 4>;

Saved Save(KrTensor* x, bool as_copy) { return Saved::Of(as_copy ? "copy"_op(x) : Alias(x)); }

// Whether the shape rule accepts the call. With sizes that depend on data, it gives no results.
bool Infers(const KrOp* op, const KrValue* args, Results& results) {
  KrError* error = api->infer(op, args, nullptr, results.data());
  if (error == nullptr) return true;
  const KrErrorCode code = error->code;
  if (code == KR_ERROR_MEMORY || code == KR_ERROR_RECURSION || code == KR_ERROR_INTERRUPTED) {
    Throw(error);
  }
  api->error_free(error);
  return code == KR_ERROR_DATA_DEPENDENT;
}

// A mode may answer a call that the shape rule rejects. Formulas rely on valid shapes and axes,
// though not on devices or strides.
bool SuitsFormulas(const KrOp* op, const KrValue* args, const KrDevice* device) {
  Results unused(op->schema->num_results);
  if (Infers(op, args, unused)) return true;
  Arguments outlines;
  for (const KrValue& arg : std::span(args, op->schema->num_args)) {
    outlines.Append(MapTensors(arg, [&](const KrTensor* x) {
      return NewTensor(device, MakeLayout(DTypeOf(x), ShapeOf(x)), KR_STORAGE_NO_DATA);
    }));
  }
  return Infers(op, outlines.data(), unused);
}

// A call of a plain operator, on its way to being a node.
class Recording {
 public:
  Recording(const KrOp* op, const KrValue* args) : op_(op), args_(args) {
    ForEachTensor(std::span(args, op->schema->num_args), [&](KrTensor* x) {
      tensors_.push_back(x);
      edges_.push_back(HistoryOf(x));
    });
  }

  bool has_history() const { return std::ranges::any_of(edges_, &Edge::operator bool); }
  // Treats the first tensor, or every one, as a constant.
  void CutFirst() { edges_.front() = {}; }
  void CutAll() { std::ranges::fill(edges_, Edge()); }

  // Makes the node, and saves the inputs that it needs, before `written` are overwritten.
  void Start(Rule rule, const Tensors& written = {}) {
    if (rule.kind == Rule::kFormula && !tensors_.empty() && HasOtherModes() &&
        !SuitsFormulas(op_, args_, tensors_[0]->device)) {
      rule = {Rule::kInvalid};
    }
    object_ = NewNode(op_, rule, args_, edges_);
    for (const Input& input : node().inputs) reads_ |= input.edge ? rule.ReadsFor(input.arg) : 0;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Input& input = node().inputs[i];
      KrTensor* x = tensors_[i];
      if (((reads_ >> input.arg) & 1) == 0) continue;
      // A generator's state moves on right after the call.
      const bool is_doomed = std::ranges::count(written, x->storage, &KrTensor::storage) > 0 ||
                             (HasTag(op_, KR_OP_RANDOM) && !IsInexact(DTypeOf(x)));
      input.saved = Save(x, is_doomed);
    }
  }

  // `results` are those of the operator, or of its pure form if it writes. Returns the history of
  // each tensor among them.
  absl::InlinedVector<Edge, 1> Finish(std::span<const KrValue> results, bool saves_copies = false) {
    Node& made = node();
    absl::InlinedVector<Edge, 1> edges;
    ForEachTensor(results, [&](KrTensor* result) {
      const int index = static_cast<int>(edges.size());
      const bool varies = IsInexact(DTypeOf(result)) &&
                          (made.rule.kind != Rule::kFormula || made.rule.formula->Covers(index));
      edges.push_back(varies ? Edge{object_, index} : Edge());
      made.outputs.push_back({Type(result), {}});
      if ((reads_ & kResults) == 0) return;
      made.outputs.back().saved = Save(result, saves_copies);
    });
    if (made.rule.kind == Rule::kService) {
      made.results = MapTensors(ListValue(results), [](KrTensor*) { return Value::Adopt(Hole()); });
    }
    if (reads_ != 0) made.as_saver.Join(object_.get());
    return edges;
  }

  // A Python kernel or mode may have returned a tensor that has a life of its own.
  void MakeNew(KrValue& result) const {
    bool is_new = true;
    ForEachTensor(result, [&](KrTensor* x) { is_new = is_new && IsNew(x); });
    if (is_new) return;
    const Value given = Value::Adopt(std::exchange(result, kr_none()));
    result = MapTensors(*given, [&](KrTensor* x) {
               return IsNew(x) ? Tensor::Share(x) : Alias(x);
             }).Release();
  }

 private:
  Node& node() const { return Node::Of(object_.get()); }
  bool HasOtherModes() const {
    uint64_t keys = api->keys_active();
    for (const KrTensor* x : tensors_) keys |= x->keys;
    return (keys & ~autograd_key->mask) != 0;
  }
  bool IsNew(KrTensor* x) const {
    return (x->keys & autograd_key->mask) == 0 &&
           (kr_use_count(&x->object) == 1 || std::ranges::count(tensors_, x) == 0);
  }

  const KrOp* op_;
  const KrValue* args_;
  Tensors tensors_;
  absl::InlinedVector<Edge, 4> edges_;
  Object object_;
  ReadSet reads_ = 0;
};

bool HasInexact(std::span<const KrValue> values) {
  bool found = false;
  ForEachTensor(values, [&](const KrTensor* x) { found |= IsInexact(DTypeOf(x)); });
  return found;
}

void RecordPure(const KrCall& call, const KrValue* args, KrValue* results) {
  if (RecordParts(call, args, results)) return;
  Continue(call, args, results);
  const std::span made(results, call.num_results);
  if (!HasInexact(made)) return;
  const KrOp* op = PlainForm(call.op);
  Recording recording(op, args);
  if (!recording.has_history()) return;
  for (KrValue& result : made) recording.MakeNew(result);
  recording.Start(RuleFor(op, args));
  auto edges = recording.Finish(made);
  Edge* edge = edges.data();
  ForEachTensor(made, [&](KrTensor* result) {
    if (Edge& history = *edge++) Track(result, std::move(history));
  });
}

// The histories of the tensors among `views`, the results of the view operator `op`.
absl::InlinedVector<Edge, 1> HistoriesOfViews(const KrOp* op, const KrValue* args,
                                              Recording& recording,
                                              std::span<const KrValue> views) {
  const Rule rule = RuleFor(op, args);
  const bool by_place = rule.kind == Rule::kNone || rule.kind == Rule::kDecomposition;
  recording.Start(by_place ? Rule() : rule);
  auto edges = recording.Finish(views);
  Edge* edge = edges.data();
  for (size_t i = 0; i < views.size() && by_place; ++i) {
    const int alias = op->schema->results[i].alias;
    KrTensor* base = alias >= 0 ? TensorOf(args[alias]) : nullptr;
    ForEachTensor(views[i], [&](const KrTensor* view) {
      Edge& history = *edge++;
      if (history && base != nullptr && DTypeOf(view) == DTypeOf(base)) {
        history = HistoryOf(base) ? HistoryByPlace(base, view->layout) : Edge();
      }
    });
  }
  return edges;
}

void RecordView(const KrCall& call, const KrValue* args, KrValue* results) {
  Continue(call, args, results);
  const std::span views(results, call.num_results);
  if (!HasInexact(views)) return;
  Recording recording(call.op, args);
  for (KrValue& view : views) recording.MakeNew(view);
  absl::InlinedVector<Edge, 1> edges;
  if (recording.has_history()) edges = HistoriesOfViews(call.op, args, recording, views);
  size_t next = 0;
  for (int i = 0; i < call.num_results; ++i) {
    const int alias = call.op->schema->results[i].alias;
    KrTensor* base = alias >= 0 ? TensorOf(args[alias]) : nullptr;
    ForEachTensor(views[i], [&](KrTensor* view) {
      Edge history = edges.empty() ? Edge() : std::move(edges[next++]);
      if (base != nullptr && IsInexact(DTypeOf(base)) && IsInexact(DTypeOf(view))) {
        TrackView(view, base, std::move(history));
      } else if (history) {
        Track(view, std::move(history));
      }
    });
  }
}

// The pure form of a view, and the in-place one, have the histories that the view would have.
absl::InlinedVector<Edge, 1> HistoriesOfOrigin(const KrCall& call, const KrValue* args) {
  const KrOp* origin = call.op->schema->origin;
  Recording recording(origin, args);
  if (!recording.has_history()) return {};
  Results views(origin->schema->num_results);
  Check(api->infer(origin, args, nullptr, views.data()));
  return HistoriesOfViews(origin, args, recording, views.span());
}

void RecordCopyOfView(const KrCall& call, const KrValue* args, KrValue* results) {
  auto edges = HistoriesOfOrigin(call, args);
  Continue(call, args, results);
  if (edges.empty()) return;
  Edge* edge = edges.data();
  ForEachTensor(std::span(results, call.num_results), [&](KrTensor* copy) {
    if (Edge& history = *edge++) Track(copy, std::move(history));
  });
}

void RecordInPlaceView(const KrCall& call, const KrValue* args, KrValue* results) {
  KrTensor* x = TensorOf(args[0]);
  if (call.op->schema->origin == nullptr) {
    if (Recording(call.op, args).has_history()) {
      Fail(KR_ERROR_RUNTIME, "cannot be recorded, and is given a tensor that requires a gradient");
    }
    Continue(call, args, results);
    if (x != nullptr) LeaveFamily(x);
    return;
  }
  if (!FindVariable(x)) return Continue(call, args, results);
  auto edges = HistoriesOfOrigin(call, args);
  PrepareToRelay(x);
  Continue(call, args, results);
  FinishRelay(x, edges.empty() ? Edge() : std::move(edges[0]));
}

// Such as a comparison, whose result is cast to its destination.
bool GivesWholeNumbers(const KrOp* op, const KrValue* args) {
  Results result(1);
  // If the rule rejects it, the call itself will say why.
  return Infers(op, args, result) && result[0].tag != KR_NONE && !HasInexact(result.span());
}

void RecordWrite(const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  const KrOp* op = PlainForm(call.op);
  const KrValue* op_args = schema.form == KR_FORM_OUT ? args + 1 : args;
  Recording recording(op, op_args);
  Tensors written;
  ForEachWrittenTensor(schema, args, [&](KrTensor* x) { written.push_back(x); });
  if (!recording.has_history() && (schema.form != KR_FORM_OUT || !HistoryOf(written[0]))) {
    return Continue(call, args, results);
  }

  bool storage_holds_node = false;
  for (KrTensor* x : written) storage_holds_node |= IsInexact(DTypeOf(x)) && PrepareToWrite(x);
  const Rule rule = RuleFor(op, op_args);
  const Formula* formula = rule.kind == Rule::kFormula ? rule.formula : nullptr;
  if (schema.form != KR_FORM_PLAIN && (schema.form == KR_FORM_OUT || formula == nullptr) &&
      GivesWholeNumbers(op, op_args)) {
    recording.CutAll();
  } else if (formula != nullptr && formula->overwrites && IsView(written[0])) {
    recording.CutFirst();  // It would only add zeros to the gradient of the whole.
  }
  recording.Start(rule, written);
  Continue(call, args, results);

  absl::InlinedVector<KrValue, 2> outputs;
  for (int i = 0; i < call.num_results; ++i) {
    if (schema.results[i].alias >= 0) continue;
    recording.MakeNew(results[i]);
    outputs.push_back(results[i]);
  }
  for (int i = 0; i < call.num_args; ++i) {
    if (IsWritten(schema.args[i])) outputs.push_back(args[i]);
  }
  auto edges = recording.Finish(outputs, storage_holds_node);
  size_t next = 0;
  ForEachTensor(outputs, [&](KrTensor* x) {
    const bool is_written = next >= edges.size() - written.size();
    if (Edge& history = edges[next++]) (is_written ? FinishWrite : Track)(x, std::move(history));
  });
}

}  // namespace

void Record(KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  if (HasTag(call.op, KR_OP_READS_DATA | KR_OP_SHARES_DATA)) {
    RefuseLossyRead(call, args);
    return Continue(call, args, results);
  }
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW)) return RecordInPlaceView(call, args, results);
  if (HasTag(call.op, KR_OP_MUTATES)) return RecordWrite(call, args, results);
  if (HasTag(call.op, KR_OP_VIEW)) return RecordView(call, args, results);
  const bool copies_view = schema.form == KR_FORM_PURE && HasTag(schema.origin, KR_OP_VIEW);
  (copies_view ? RecordCopyOfView : RecordPure)(call, args, results);
}

void CutOffViews(KrCall& call, const KrValue* args, KrValue* results) {
  Continue(call, args, results);
  if (!HasTag(call.op, KR_OP_VIEW) || RecordingScope::IsOn()) return;
  ForEachTensor(std::span(results, call.num_results), [](KrTensor* view) {
    if (IsInexact(DTypeOf(view)) && (view->keys & autograd_key->mask) == 0) TrackHiddenView(view);
  });
}

void RecordOpaque(std::span<const Tensor> results, std::span<const Tensor> written,
                  std::span<const Tensor> inputs, std::string_view reason) {
  std::vector<Edge> edges;
  std::vector<const KrTensor*> given;
  for (const Tensor& x : inputs) {
    edges.push_back(HistoryOf(x.get()));
    given.push_back(x.get());
  }
  if (std::ranges::none_of(edges, &Edge::operator bool)) return;
  std::ranges::sort(given);
  const Opaque opaque(edges, reason);
  for (const Tensor& x : written) {
    if (!IsInexact(DTypeOf(x.get())) || LiesInLeaf(x.get())) continue;
    PrepareToWrite(x.get());
    FinishWrite(x.get(), opaque.Add(Type(x.get())));
  }
  for (const Tensor& x : results) {
    if (!IsInexact(DTypeOf(x.get())) || std::ranges::binary_search(given, x.get())) continue;
    Track(x.get(), opaque.Add(Type(x.get())));
  }
}

}  // namespace keyrail::autograd
