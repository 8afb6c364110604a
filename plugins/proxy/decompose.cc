// The key `decompose`, which replaces each operator by primitives before a trace sees it.
//
// It lies above `functional`, since decompositions write and take views like any program.
#include <algorithm>
#include <mutex>
#include <vector>

#include "keyrail/sdk/format.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/services.h"

namespace keyrail::proxy {
namespace {

constinit const Op kCopy("copy");
constinit const Op kCopyInto("copy_");
constinit const Op kEmpty("empty");
constinit const Op kRestride("restride");

const KrKey* decompose_key = nullptr;

// The derived forms go the way of their origin.
const KrOp* PlainForm(const KrOp* op) {
  return op->schema->origin != nullptr ? op->schema->origin : op;
}

bool HasKernel(const KrOp* op, KrRole role) {
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  return std::ranges::any_of(
      ItemsOf(*kernels), [&](const KrValue& kernel) { return kernel.as.items[0].as.i == role; });
}

bool IsPrimitive(const KrOp* op) {
  return !HasTag(op, KR_OP_SERVICE) && !HasKernel(PlainForm(op), KR_ROLE_DECOMPOSITION);
}

class Decomposer {
 public:
  static constexpr char kTypeName[] = "decomposer";

  explicit Decomposer(std::span<const KrValue> keep) {
    for (const KrValue& kept : keep) {
      const KrOp* op = kept.as.op;
      if (op->schema == nullptr) Fail(KR_ERROR_VALUE, "cannot keep the undefined ", op->name);
      if (!IsPrimitive(op) && !HasKernel(PlainForm(op), KR_ROLE_RULE)) {
        Fail(KR_ERROR_VALUE, "cannot keep ", op->name,
             ", which is a composite: it expands before any mode sees it");
      }
      spared_[PlainForm(op)] = true;
    }
  }

  bool Spares(const KrOp* op) {
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = spared_.try_emplace(PlainForm(op));
    if (is_new) entry->second = IsPrimitive(op);
    return entry->second;
  }

 private:
  std::mutex mutex_;
  HashMap<const KrOp*, bool> spared_;
};

// Gives a decomposition's results the rule's strides, and storages of their own.
class Fitter {
 public:
  explicit Fitter(std::span<const KrValue> args) {
    ForEachTensor(args, [&](const KrTensor* tensor) { taken_.push_back(tensor->storage); });
  }

  // With no plan, as for a size that depends on data, the result is row-major.
  Value Fit(const KrValue& made, const KrValue& planned) {
    const bool has_plan = planned.tag != KR_NONE;
    if (has_plan && !Resembles(made, planned)) {
      Fail(KR_ERROR_VALUE, "the decomposition gave ", FormatValue(made),
           " where the shape rule says ", FormatValue(planned));
    }
    if (made.tag == KR_LIST) {
      return Value::List(made.count, [&](size_t i) {
        return Fit(made.as.items[i], has_plan ? planned.as.items[i] : planned);
      });
    }
    KrTensor* tensor = TensorOf(made);
    if (tensor == nullptr) return Value::Copy(made);
    const Tensor plan =
        has_plan ? Tensor::Share(planned.as.tensor)
                 : NewTensor(tensor->device, MakeLayout(DTypeOf(tensor), ShapeOf(tensor)),
                             KR_STORAGE_NO_DATA);
    if (!CanStandFor(tensor, plan.get())) return kRestride(tensor, SizeList(StridesOf(plan.get())));
    taken_.push_back(tensor->storage);
    return Tensor::Share(tensor);
  }

 private:
  static bool Resembles(const KrValue& made, const KrValue& planned) {
    if (made.tag != planned.tag) return false;
    if (made.tag != KR_TENSOR) return made.count == planned.count;
    const KrTensor* a = made.as.tensor;
    const KrTensor* b = planned.as.tensor;
    return DTypeOf(a) == DTypeOf(b) && a->device == b->device &&
           Require(Equal(ShapeOf(a), ShapeOf(b)));
  }

  bool CanStandFor(const KrTensor* made, const KrTensor* plan) const {
    return (made->flags & KR_TENSOR_READ_ONLY) == 0 && made->layout.offset == 0 &&
           std::ranges::find(taken_, made->storage) == taken_.end() &&
           Known(Equal(StridesOf(made), StridesOf(plan))) &&
           Known(Size(made->storage->nbytes) == plan->storage->nbytes);
  }

  std::vector<const KrStorage*> taken_;
};

// Eager execution does not run a decomposition that has nothing to compute.
bool AllEmpty(const KrOp* op, const Results& planned) {
  bool empty = planned.size() > 0 && !HasTag(op, KR_OP_MUTATES | KR_OP_CHECKS_DATA);
  for (const KrValue& result : planned.span()) {
    empty = empty && result.tag == KR_TENSOR && Known(Size(result.as.tensor->numel) == 0);
  }
  return empty;
}

// Nor does it let one see an input that overlaps what it writes.
Value Unshared(const KrCall& call, const KrValue* args, int index) {
  const KrSchema& schema = *call.op->schema;
  return MapTensors(args[index], [&](KrTensor* input) {
    bool overlaps = false;
    ForEachWrittenTensor(schema, args, [&](const KrTensor* written) {
      overlaps |= api->tensor_overlap(written, input) != KR_OVERLAP_NONE;
    });
    return overlaps && !IsWritten(schema.args[index]) ? kCopy(input) : Tensor::Share(input);
  });
}

void ExpandPlain(const KrCall& call, const KrValue* args, const Results& planned,
                 KrValue* results) {
  Results made(call.num_results);
  if (AllEmpty(call.op, planned)) {
    for (int i = 0; i < call.num_results; ++i) {
      const KrTensor* plan = planned[i].as.tensor;
      made.Set(i, kEmpty(SizeList(ShapeOf(plan)), kr_dtype(DTypeOf(plan)), plan->device));
    }
  } else {
    Arguments unshared;
    for (int i = 0; i < call.num_args; ++i) unshared.Append(Unshared(call, args, i));
    Check(api->decompose(call.op, unshared.data(), made.data()));
  }
  Fitter fitter(ArgsOf(call, args));
  for (int i = 0; i < call.num_results; ++i) {
    const int alias = call.op->schema->results[i].alias;
    const bool is_view = alias >= 0 && !IsWritten(call.op->schema->args[alias]);
    results[i] = (is_view      ? made.Take(i)
                  : alias >= 0 ? Value::Copy(args[alias])
                               : fitter.Fit(made[i], planned[i]))
                     .Release();
  }
}

// The in-place and out= forms: the origin computes, and its result is written.
void ExpandWriting(const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  const int skipped = schema.form == KR_FORM_OUT ? 1 : 0;
  Value result;
  Check(api->call(schema.origin, args + skipped, call.num_args - skipped, result.Out()));
  results[0] = kCopyInto.Invoke(args[0], result).Release();
}

void ExpandPure(const KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& origin = *call.op->schema->origin->schema;
  const auto copy = [](KrTensor* tensor) { return kCopy(tensor); };
  Arguments copies;
  for (int i = 0; i < call.num_args; ++i) {
    copies.Append(IsWritten(origin.args[i]) ? MapTensors(args[i], copy) : Value::Copy(args[i]));
  }
  Results made(origin.num_results);
  Check(api->call(call.op->schema->origin, copies.data(), call.num_args, made.data()));
  for (int i = 0; i < origin.num_results; ++i) {
    const int alias = origin.results[i].alias;
    if (alias >= 0 && IsWritten(origin.args[alias])) continue;
    *results++ = (alias >= 0 ? MapTensors(made[i], copy) : made.Take(i)).Release();
  }
  for (int i = 0; i < call.num_args; ++i) {
    if (IsWritten(origin.args[i])) *results++ = copies.Take(i).Release();
  }
}

void Handle(KrCall& call, const KrValue* args, KrValue* results) {
  if (HasTag(call.op, KR_OP_IN_PLACE_VIEW) || Unwrap<Decomposer>(call.instance).Spares(call.op)) {
    return Continue(call, args, results);
  }
  // Eager's errors come first.
  Results planned(call.num_results);
  if (KrError* error = api->infer(call.op, args, nullptr, planned.data())) {
    if (error->code != KR_ERROR_DATA_DEPENDENT || !HasTag(call.op, KR_OP_DYNAMIC_SHAPE)) {
      Throw(error);
    }
    api->error_free(error);
  }
  const ModeScope again(decompose_key, call.instance);
  const KrForm form = call.op->schema->form;
  if (form == KR_FORM_PLAIN) return ExpandPlain(call, args, planned, results);
  (form == KR_FORM_PURE ? ExpandPure : ExpandWriting)(call, args, results);
}

void NewDecomposer(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  results[0] = kr_object(MakeObject<Decomposer>(ItemsOf(args[0])).Release());
}

void Primitives(KrCall& /*call*/, const KrValue* /*args*/, KrValue* results) {
  Value ops;
  Check(api->op_list(ops.Out()));
  std::vector<KrValue> primitives;
  std::ranges::copy_if(ItemsOf(*ops), std::back_inserter(primitives),
                       [](const KrValue& op) { return IsPrimitive(op.as.op); });
  results[0] = Value::Copy(ListValue(primitives)).Release();
}

}  // namespace

void RegisterDecomposition(const Registrar& registrar) {
  decompose_key = registrar.Mode("decompose", "functional proxy fake",
                                 "fake_twins autocast autograd python_modes python_subclasses",
                                 kKernel<Handle>);
  registrar.Service("proxy::new_decomposer(Op[] keep) -> Object", kKernel<NewDecomposer>,
                    "An instance to push on the key decompose. It spares the operators in keep.");
  registrar.Service("proxy::primitives() -> Op[]", kKernel<Primitives>,
                    "The operators that have no decomposition, with their derived forms.");
}

}  // namespace keyrail::proxy
