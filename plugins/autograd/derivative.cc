#include "plugins/autograd/derivative.h"

#include "keyrail/sdk/format.h"
#include "plugins/autograd/captures.h"
#include "plugins/autograd/decomposed.h"
#include "plugins/autograd/engine.h"
#include "plugins/autograd/formulas/formula.h"
#include "plugins/autograd/variable.h"

namespace keyrail::autograd {
namespace {

// Null if it was not saved.
Tensor Unpack(const Node& node, const Saved& slot, const Type& type, const char* name) {
  Lock lock = LockGraph();
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): it outlives the lock.
  const Saved saved = slot;
  lock.unlock();
  if (saved.state == Saved::kFreed) {
    Fail(KR_ERROR_RUNTIME, "an earlier pass has freed the tensors that ", node.name(),
         " saved; give that pass retain_graph=True");
  }
  if (saved.state == Saved::kOverwritten ||
      (saved.alias &&
       __atomic_load_n(&saved.alias->storage->version, __ATOMIC_RELAXED) != saved.version)) {
    Fail(KR_ERROR_RUNTIME, "the gradient of ", node.name(), " needs its ", name, ", ",
         FormatType(type.dtype(), type.shape()),
         ", which has since been modified by an in-place operation");
  }
  if (ChangedThroughExport(saved)) {
    Fail(KR_ERROR_RUNTIME, "the gradient of ", node.name(), " needs its ", name, ", ",
         FormatType(type.dtype(), type.shape()),
         ", which has since been modified through an array or a buffer that shares its memory");
  }
  return saved.alias;
}

Tensor WithHistory(const Tensor& saved, Edge history) {
  if (!saved) return nullptr;
  Tensor x = Alias(saved.get());
  Track(x.get(), std::move(history));
  return x;
}

// The tensors that a node saved, one for each of its inputs and outputs.
struct Unpacked {
  Unpacked(KrObject* object, std::span<const bool> wanted, bool records) {
    const Node& node = Node::Of(object);
    ReadSet reads = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) reads |= node.rule.ReadsFor(node.inputs[i].arg);
    }
    for (const Input& input : node.inputs) {
      Tensor& x = inputs.emplace_back();
      if (((reads >> input.arg) & 1) == 0) continue;
      x = Unpack(node, input.saved, input.type, node.op->schema->args[input.arg].name);
      if (records) x = WithHistory(x, input.edge);
    }
    for (const Output& output : node.outputs) {
      const int index = static_cast<int>(outputs.size());
      Tensor& x = outputs.emplace_back();
      if ((reads & kResults) == 0) continue;
      x = Unpack(node, output.saved, output.type, "result");
      const bool varies = IsInexact(output.type.dtype());
      if (records) x = WithHistory(x, varies ? Edge{Object::Share(object), index} : Edge());
    }
  }

  void FillArguments(const Node& node, Arguments& args) const {
    const Tensor* next = inputs.data();
    for (const Value& arg : node.args) args.Append(FillHoles(*arg, [&] { return Value(*next++); }));
  }

  Gradients inputs;
  Gradients outputs;
};

Gradients ByFormula(const Node& node, const KrValue* args, std::span<const Tensor> results,
                    const Gradients& given, std::span<const bool> wanted, Pick* pick = nullptr) {
  Gradients gradients(node.inputs.size());
  const int output = node.rule.formula->output;
  if (output != kEveryOutput && !given[output]) return gradients;
  Step step(args, node.inputs, results, given, output, pick);
  for (size_t i = 0; i < gradients.size(); ++i) {
    step.Select(i);
    if (wanted[i]) gradients[i] = node.rule.formula->gradient(step);
  }
  return gradients;
}

// A foreign gradient may have any shape to which the argument was broadcast.
Tensor CheckedGradient(const Node& node, const Input& input, const KrValue& given) {
  if (given.tag == KR_NONE) return nullptr;
  const KrTensor* x = TensorOf(given);
  if (x == nullptr || KindOf(DTypeOf(x)) != Kind::kFloat ||
      !BroadcastsTo(input.type.shape(), ShapeOf(x))) {
    Fail(x == nullptr || KindOf(DTypeOf(x)) != Kind::kFloat ? KR_ERROR_TYPE : KR_ERROR_VALUE,
         "the derivative of ", node.name(), " gave ", FormatValue(given), " for '",
         node.op->schema->args[input.arg].name, "', which is ", input.type);
  }
  return Tensor::Share(given.as.tensor);
}

Gradients ByService(const Node& node, const Unpacked& saved, const Gradients& gradients,
                    std::span<const bool> wanted) {
  Arguments args;
  saved.FillArguments(node, args);
  const Tensor* result = saved.outputs.data();
  const Value results = FillHoles(*node.results, [&] { return Value(*result++); });
  size_t next = 0;
  const Value given = FillHoles(*node.results, [&]() -> Value {
    const Type& type = node.outputs[next].type;
    const Tensor& gradient = gradients[next++];
    return gradient || !IsInexact(type.dtype()) ? gradient : Filled(type, 0);
  });
  absl::InlinedVector<KrValue, 8> needed(args.size(), kr_bool(false));
  for (size_t i = 0; i < wanted.size(); ++i) needed[node.inputs[i].arg].as.i |= wanted[i] ? 1 : 0;

  const KrValue request[] = {kr_op(node.op), ListValue(args.span()), *results, *given,
                             ListValue(needed)};
  Results answer(KR_MAX_RESULTS);
  Check(api->call(node.rule.service, request, std::size(request), answer.data()));
  const std::span<const KrValue> entries =
      answer[0].tag == KR_LIST ? ItemsOf(answer[0]) : answer.span().first(1);
  if (std::ssize(entries) > args.size()) {
    Fail(KR_ERROR_VALUE, "the derivative of ", node.name(), " gave ", entries.size(),
         " gradients for ", args.size(), " arguments");
  }

  Gradients found(wanted.size());
  for (size_t i = 0, item = 0; i < wanted.size(); ++i) {
    const Input& input = node.inputs[i];
    item = i > 0 && node.inputs[i - 1].arg == input.arg ? item + 1 : 0;
    if (!wanted[i] || input.arg >= std::ssize(entries)) continue;
    const KrValue* entry = &entries[input.arg];
    if (args[input.arg].tag == KR_LIST && entry->tag != KR_NONE) {
      const size_t count = std::ranges::equal_range(node.inputs, input.arg, {}, &Input::arg).size();
      if (entry->tag != KR_LIST || entry->count != count) {
        Fail(KR_ERROR_VALUE, "the derivative of ", node.name(), " gave ", FormatValue(*entry),
             " for the list of ", count, " tensors '", node.op->schema->args[input.arg].name, "'");
      }
      entry = &entry->as.items[item];
    }
    found[i] = CheckedGradient(node, input, *entry);
  }
  return found;
}

// The results of the operator, or of its pure form if it writes.
std::vector<Tensor> Decomposed(const KrOp* op, Arguments& args) {
  const KrSchema& schema = *op->schema;
  for (int i = 0; i < schema.num_args; ++i) {
    if (!IsWritten(schema.args[i])) continue;
    args.Set(i, MapTensors(args[i], [](KrTensor* x) { return "copy"_op(x); }));
  }
  Results results(schema.num_results);
  Check(api->decompose(op, args.data(), results.data()));
  std::vector<Tensor> outputs;
  const auto add = [&](KrTensor* x) { outputs.push_back(Tensor::Share(x)); };
  for (int i = 0; i < schema.num_results; ++i) {
    if (schema.results[i].alias < 0) ForEachTensor(results[i], add);
  }
  ForEachWrittenTensor(schema, args.data(), add);
  return outputs;
}

// The forward pass ran the operator's own kernel, and saved only its arguments.
Gradients ByDecomposition(const Node& node, Unpacked saved, const Gradients& gradients,
                          std::span<const bool> wanted, bool records) {
  Pass pass = {.keeps_saved = records, .records = records};
  {
    const RecordingScope on(true);
    const bool may_capture = MayCapture(node.op);
    std::vector<Edge> relays;
    for (size_t i = 0; i < wanted.size(); ++i) {
      const Input& input = node.inputs[i];
      Edge history = records ? input.edge : Edge();
      if (wanted[i] || (history && may_capture)) history = NewRelay(input.type, history);
      if (wanted[i]) pass.targets.push_back(history);
      if (history && may_capture) relays.push_back(history);
      saved.inputs[i] = WithHistory(saved.inputs[i], std::move(history));
    }
    Arguments args;
    saved.FillArguments(node, args);
    const std::vector<Tensor> outputs = Decomposed(node.op, args);
    for (size_t i = 0; i < outputs.size() && i < gradients.size(); ++i) {
      Edge history = gradients[i] ? HistoryOf(outputs[i].get()) : Edge();
      if (!history) continue;
      if (may_capture && DependOnOthers({&history, 1}, relays, /*stops_at_inputs=*/true)[0]) {
        Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot differentiate ", node.op->name,
             ": its composite captures a tensor that requires a gradient, which the call was also "
             "given or did not use; let the tensor be an argument alone");
      }
      const RecordingScope as_before(records);
      pass.seeds.emplace_back(std::move(history), FitTo(Type(outputs[i].get()), gradients[i]));
    }
  }
  std::vector<Tensor> reached = RunBackward(std::move(pass));
  Gradients found(wanted.size());
  for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
    if (wanted[i]) found[i] = std::move(reached[next++]);
  }
  return found;
}

void CheckDifferentiable(const Node& node) {
  Opaque::Refuse(node);
  const auto is_complex = [](const auto& x) { return KindOf(x.type.dtype()) == Kind::kComplex; };
  if (std::ranges::any_of(node.inputs, is_complex) ||
      std::ranges::any_of(node.outputs, is_complex)) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot differentiate ", node.name(),
         " here: complex gradients are not supported");
  }
  if (node.rule.kind == Rule::kNone) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot differentiate ", node.name(),
         ": it has no derivative and no decomposition");
  }
  if (node.rule.kind == Rule::kInvalid) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot differentiate ", node.name(),
         " here: a mode or a subclass answered a call that its shape rule rejects");
  }
  if (node.rule.kind == Rule::kDecomposition && HasTag(node.op, KR_OP_RANDOM) &&
      !IsRecordedInParts(node.op)) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot differentiate ", node.name(),
         ": its decomposition could draw other numbers a second time; give it a derivative");
  }
}

void FitAll(const Node& node, Gradients& found) {
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i]) found[i] = FitTo(node.inputs[i].type, std::move(found[i]));
  }
}

}  // namespace

Gradients Differentiate(KrObject* object, const Gradients& gradients, std::span<const bool> wanted,
                        bool records, Pick* pick) {
  const Node& node = Node::Of(object);
  if (std::ranges::count(wanted, true) == 0) return Gradients(wanted.size());
  CheckDifferentiable(node);
  Unpacked saved(object, wanted, records);
  Gradients found;
  if (node.rule.kind == Rule::kFormula) {
    Arguments args;
    saved.FillArguments(node, args);
    found = ByFormula(node, args.data(), saved.outputs, gradients, wanted, pick);
  } else if (node.rule.kind == Rule::kService) {
    found = ByService(node, saved, gradients, wanted);
  } else {
    found = ByDecomposition(node, std::move(saved), gradients, wanted, records);
  }
  FitAll(node, found);
  return found;
}

Value SavedArgument(const Node& node, int index) {
  auto input = std::ranges::find(node.inputs, index, &Input::arg);
  return FillHoles(*node.args[index], [&] {
    const Input& next = *input++;
    return Value(Unpack(node, next.saved, next.type, node.op->schema->args[index].name));
  });
}

Value BuiltInDerivative(const KrOp* op, KrValue args, KrValue results, KrValue grads,
                        KrValue flags) {
  const Formula* formula = FindFormula(op->name);
  const std::span<const KrValue> given = ItemsOf(args);
  const std::span<const KrValue> needed = ItemsOf(flags);
  if (formula == nullptr || op->schema == nullptr) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "autograd has no formula for ", op->name);
  }
  const KrOp* pure = HasTag(op, KR_OP_MUTATES) ? op->schema->pure : op;
  const size_t num_results = pure->schema->num_results;
  if (std::ssize(given) != op->schema->num_args || needed.size() != given.size() ||
      ItemsOf(results).size() != num_results || ItemsOf(grads).size() != num_results) {
    Fail(KR_ERROR_VALUE, "the derivative of ", op->name, " takes ", op->schema->num_args,
         " arguments and flags, and ", num_results, " results and gradients");
  }
  // Formulas rely on valid arguments, and on results and a gradient that suit them.
  Results actual(static_cast<int>(num_results));
  Check(api->call(pure, given.data(), op->schema->num_args, actual.data()));
  if (formula->suits != nullptr && !formula->suits(given.data())) {
    Fail(KR_ERROR_NOT_IMPLEMENTED, "this call of ", op->name,
         " is differentiated by decomposition");
  }
  size_t count = 0;
  ForEachTensor(given, [&](KrTensor*) { ++count; });
  std::vector<Edge> no_edges(count);
  const Object object = NewNode(op, {Rule::kFormula, 0, formula}, given.data(), no_edges);
  Node& node = Node::Of(object.get());
  Gradients outputs;
  ForEachTensor(actual.span(), [&](KrTensor* x) {
    node.outputs.push_back({Type(x), {}});
    outputs.push_back(Tensor::Share(x));
  });
  CheckDifferentiable(node);
  Gradients gradients(num_results);
  for (int i = 0; i < std::ssize(gradients); ++i) {
    if (!formula->Covers(i)) continue;
    KrTensor* gradient = TensorOf(grads.as.items[i]);
    if (gradient == nullptr || !node.outputs[i].type.Describes(gradient)) {
      Fail(KR_ERROR_VALUE, "the derivative of ", op->name, " needs a gradient of ",
           node.outputs[i].type);
    }
    gradients[i] = Tensor::Share(gradient);
  }
  absl::InlinedVector<bool, 8> wanted;
  for (const Input& input : node.inputs) {
    wanted.push_back(Identical(needed[input.arg], kr_bool(true)) && IsInexact(input.type.dtype()));
  }
  Gradients found = ByFormula(node, given.data(), outputs, gradients, wanted);
  FitAll(node, found);
  Tensor* next = found.data();
  return Value::List(given.size(), [&](size_t i) {
    const bool has_tensors = std::ranges::count(node.inputs, static_cast<int>(i), &Input::arg) > 0;
    return has_tensors ? FillHoles(*node.args[i], [&] { return Value(*next++); }) : Value();
  });
}

}  // namespace keyrail::autograd
