#include "plugins/verify/program.h"

#include <algorithm>
#include <unordered_map>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/format.h"
#include "libs/text/escape.h"

namespace keyrail::verify {
namespace {

using Slots = std::unordered_map<int64_t, Tensor>;

// For an operator that has neither samples nor a tolerance, and so has promised nothing.
constexpr double kDefaultUlps = 64;
constexpr size_t kMostStepsShown = 16;

bool IsNumber(const KrValue& value) {
  return (value.tag >= KR_BOOL && value.tag <= KR_FLOAT) || value.tag == KR_COMPLEX;
}

Tensor OnHost(const KrValue& number, KrDType dtype) {
  Tensor tensor = NewTensor(api->device_host(), MakeLayout(dtype, {}));
  StoreElement(number, dtype, kr_tensor_data(tensor.get()));
  return tensor;
}

// A result that is a number is compared as a tensor. Null for anything else.
Tensor AsTensor(const KrValue& value) {
  if (!IsNumber(value)) return Tensor::Share(TensorOf(value));
  const bool is_exact = value.tag < KR_FLOAT;
  return OnHost(value, is_exact                ? KR_DTYPE_INT64
                       : value.tag == KR_FLOAT ? KR_DTYPE_FLOAT64
                                               : KR_DTYPE_COMPLEX128);
}

// The host turns a 0-d CPU tensor into a number, which would no longer widen the other operands.
bool NumbersNeedTheirDType(const KrCall& call, const KrValue* args) {
  bool has_narrower = false;
  for (int i = 0; i < call.num_args; ++i) {
    if (((call.promoted_args >> i) & 1) == 0 || args[i].tag != KR_TENSOR) continue;
    const KrDType dtype = DTypeOf(args[i].as.tensor);
    if (dtype == call.promoted_dtype) return false;
    has_narrower |= IsInteger(dtype) ? IsInteger(call.promoted_dtype)
                                     : IsInexact(dtype) && IsInexact(call.promoted_dtype);
  }
  return has_narrower;
}

// The tensor that the kernel was given to fill, if it is not as a new one would be. A kernel may be
// wrong only in place, or only with gaps in its result, and the saved call has to repeat that.
KrTensor* DestinationOf(const KrActivity& kernel) {
  const KrCall& call = *kernel.call;
  KrTensor* result = call.op->schema->out != nullptr ? TensorOf(kernel.results[0]) : nullptr;
  if (result == nullptr || !HasData(result)) return nullptr;
  bool is_special =
      !IsContiguous(result) || result->storage->nbytes != result->numel * result->itemsize;
  ForEachTensor(ArgsOf(call, kernel.args), [&](const KrTensor* input) {
    is_special |= api->tensor_overlap(result, input) != KR_OVERLAP_NONE;
  });
  return is_special ? result : nullptr;
}

template <typename Visit>
void ForEachNumber(std::span<const KrValue> terms, const Visit& visit) {
  for (const KrValue& term : terms) {
    if (term.tag == KR_GRAPH_VALUE) visit(term.as.i);
    ForEachNumber(ItemsOf(term), visit);
  }
}

Value Bind(const KrValue& term, const Slots& slots) {
  if (term.tag == KR_GRAPH_VALUE) return slots.at(term.as.i);
  if (term.tag != KR_LIST) return Value::Copy(term);
  return Value::List(term.count, [&](size_t i) { return Bind(term.as.items[i], slots); });
}

void Store(const KrValue& term, const KrValue& result, Slots& slots) {
  if (term.tag == KR_GRAPH_VALUE) slots[term.as.i] = AsTensor(result);
  if (term.tag != KR_LIST) return;
  if (ItemsOf(result).size() != term.count) {
    Fail(KR_ERROR_VALUE, "it gives ", ItemsOf(result).size(), " results, not ", term.count);
  }
  for (uint32_t i = 0; i < term.count; ++i) Store(term.as.items[i], result.as.items[i], slots);
}

std::string DescribeTensor(const KrTensor* tensor) {
  const std::string type = FormatType(DTypeOf(tensor), ShapeOf(tensor));
  return IsContiguous(tensor) ? type : Concat(type, " strides ", StridesOf(tensor));
}

std::string DescribeTerms(std::span<const KrValue> terms,
                          const std::function<std::string(int64_t)>& name) {
  std::string text;
  for (const KrValue& term : terms) {
    text += text.empty() ? "" : ", ";
    text += term.tag == KR_GRAPH_VALUE ? name(term.as.i)
            : term.tag == KR_LIST      ? Concat("[", DescribeTerms(ItemsOf(term), name), "]")
            : term.tag == KR_DEVICE    ? "device"
                                       : Printable(FormatValue(term));
  }
  return text;
}

}  // namespace

void Program::CallPlainly(const Step& step, Arguments& args, Results& results) {
  Check(api->call(step.op, args.data(), args.size(), results.data()));
}

Program::Program(const KrActivity& activity) : activity_(activity), part_(activity.part) {
  part_ != nullptr ? AddPart() : AddKernel();
}

void Program::AddKernel() {
  const KrCall& call = *activity_.call;
  const bool types_numbers = NumbersNeedTheirDType(call, activity_.args);
  std::vector<KrValue> args;
  args.reserve(call.num_args + 1);
  KrTensor* destination = DestinationOf(activity_);
  if (destination != nullptr) args.push_back(TermFor(kr_tensor(destination), inputs_));
  for (int i = 0; i < call.num_args; ++i) {
    const KrValue& arg = activity_.args[i];
    const bool needs_type = types_numbers && IsNumber(arg) && ((call.promoted_args >> i) & 1) != 0;
    args.push_back(needs_type ? TermFor(Borrow(OnHost(arg, call.promoted_dtype)), inputs_)
                              : TermFor(arg, inputs_));
  }
  AddStep(destination != nullptr ? call.op->schema->out : call.op, std::move(args), {});
}

void Program::AddPart() {
  for (int32_t i = 0; i < part_->num_nodes; ++i) {
    KrGraphNode node = {.size = sizeof(node)};
    Check(part_->node(part_, i, &node));
    const KrSchema& schema = *node.op->schema;
    AddStep(node.op, {node.args, node.args + schema.num_args},
            {node.results, static_cast<size_t>(schema.num_results)});
  }
  const auto add = [&](std::span<const int32_t> numbers, std::vector<Port>& ports) {
    for (const int32_t number : numbers) {
      ports.push_back({number, Tensor::Share(part_->tensors[number])});
    }
  };
  add({part_->inputs, static_cast<size_t>(part_->num_inputs)}, inputs_);
  add({part_->results, static_cast<size_t>(part_->num_results)}, results_);
}

void Program::AddStep(const KrOp* op, std::vector<KrValue> args, std::span<const KrValue> results) {
  const KrSchema& schema = *op->schema;
  const bool places_results = (schema.tags & (KR_OP_FACTORY | KR_OP_DEVICE_ARGUMENT)) != 0;
  for (int i = 0; i < schema.num_args; ++i) {
    if (args[i].tag == KR_DEVICE || (places_results && schema.args[i].type == KR_TYPE_DEVICE)) {
      args[i] = kr_device(api->device_host());
    }
  }
  const KrOp* origin = schema.origin != nullptr ? schema.origin : op;
  Tolerance tolerance = ToleranceOf(origin);
  Value samples;
  Check(api->attribute_get(origin, "samples", samples.Out()));
  if (samples->tag == KR_NONE) {
    if (tolerance.ulps == 0) tolerance.ulps = kDefaultUlps;
    // It may draw from a generator that is not among its arguments.
    is_checkable_ &= (schema.tags & KR_OP_RANDOM) == 0;
  }
  // Its samples have exact sums, but a device may add the values for one place in any order.
  if (origin == "scatter_add"_op.get()) tolerance.ulps = std::max(tolerance.ulps, 1.0);
  // The later steps of a part would go on from another right answer.
  is_checkable_ &= tolerance.invariants == nullptr || (part_ == nullptr && origin == op);
  steps_.push_back({op, terms_.emplace_back(std::move(args)), results, tolerance});
}

KrValue Program::TermFor(const KrValue& value, std::vector<Port>& ports) {
  if (value.tag == KR_LIST) {
    std::vector<KrValue> items;
    for (const KrValue& item : ItemsOf(value)) items.push_back(TermFor(item, ports));
    return ListValue(terms_.emplace_back(std::move(items)));
  }
  if (value.tag != KR_TENSOR && (&ports == &inputs_ || !IsNumber(value))) return value;
  const auto number = static_cast<int32_t>(inputs_.size() + results_.size());
  ports.push_back({number, AsTensor(value)});
  return {KR_GRAPH_VALUE, 0, {.i = number}};
}

void Program::TakeResults() {
  if (part_ != nullptr) return;
  const KrSchema& schema = *steps_[0].op->schema;
  std::vector<KrValue> terms(schema.num_results, kr_none());
  for (int i = 0; i < schema.num_results; ++i) {
    if (schema.results[i].alias >= 0) continue;
    // The host will refuse a result that the kernel has left with no memory.
    ForEachTensor(activity_.results[i], [&](const KrTensor* x) { is_checkable_ &= HasData(x); });
    terms[i] = TermFor(activity_.results[i], results_);
  }
  steps_[0].results = terms_.emplace_back(std::move(terms));
}

Tensors Program::PlainTensors(const std::vector<Port>& ports) const {
  Tensors tensors;
  if (part_ == nullptr) {
    for (const Port& port : ports) tensors.push_back(port.tensor);
    return tensors;
  }
  Value plain;
  Check(part_->plain(part_, &ports == &inputs_ ? part_->inputs : part_->results,
                     static_cast<int32_t>(ports.size()), plain.Out()));
  ForEachTensor(*plain, [&](KrTensor* tensor) { tensors.push_back(Tensor::Share(tensor)); });
  return tensors;
}

Tensors Program::Inputs() const { return PlainTensors(inputs_); }
Tensors Program::Outputs() const { return PlainTensors(results_); }

bool Program::IsOverwritten(size_t input) const {
  return std::ranges::any_of(results_, [&](const Port& result) {
    return api->tensor_overlap(result.tensor.get(), inputs_[input].tensor.get()) != KR_OVERLAP_NONE;
  });
}

bool Program::HasTag(uint64_t tags) const {
  return std::ranges::any_of(steps_,
                             [&](const Step& step) { return keyrail::HasTag(step.op, tags); });
}

Tensors Program::Run(const Tensors& inputs, const Caller& caller) const {
  std::unordered_map<int64_t, const Step*> last_uses;
  for (const Step& step : steps_) {
    for (const auto terms : {step.args, step.results}) {
      ForEachNumber(terms, [&](int64_t number) { last_uses[number] = &step; });
    }
  }
  for (const Port& result : results_) last_uses[result.number] = nullptr;

  Slots slots;
  for (size_t i = 0; i < inputs.size(); ++i) slots[inputs_[i].number] = inputs[i];
  for (const Step& step : steps_) {
    Arguments args;
    for (const KrValue& term : step.args) args.Append(Bind(term, slots));
    Results results(step.op->schema->num_results);
    caller(step, args, results);
    for (int i = 0; i < results.size(); ++i) Store(step.results[i], results[i], slots);
    for (const auto terms : {step.args, step.results}) {
      ForEachNumber(terms, [&](int64_t number) {
        if (last_uses[number] == &step) slots.erase(number);
      });
    }
  }
  Tensors outputs;
  for (const Port& result : results_) outputs.push_back(slots.at(result.number));
  return outputs;
}

std::string Program::Describe(const Tensors& inputs) const {
  std::unordered_map<int64_t, const KrTensor*> given;
  for (size_t i = 0; i < inputs.size(); ++i) given[inputs_[i].number] = inputs[i].get();
  const auto name = [&](int64_t number) {
    if (!given.contains(number)) return Concat("v", number);
    const std::string type = DescribeTensor(given[number]);
    return part_ != nullptr ? Concat("v", number, ": ", type) : type;
  };
  std::string text;
  for (const Step& step : std::span(steps_).first(std::min(steps_.size(), kMostStepsShown))) {
    text += text.empty() ? "\n  call:   " : "\n          ";
    if (part_ != nullptr && !step.results.empty())
      text += DescribeTerms(step.results, name) + " = ";
    text += Concat(Printable(step.op->name), "(", DescribeTerms(step.args, name), ")");
  }
  if (steps_.size() > kMostStepsShown) {
    text += Concat("\n          and ", steps_.size() - kMostStepsShown, " more");
  }
  return text;
}

}  // namespace keyrail::verify
