#include "core/dispatch/derived_forms.h"

#include "absl/base/no_destructor.h"
#include "core/dispatch/dispatch.h"
#include "core/execute/rules.h"
#include "core/execute/staging.h"
#include "core/tensor/tensor.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail::core {
namespace {

ParamSpec Written(std::string name) {
  ParamSpec param;
  param.name = std::move(name);
  param.alias = 'a';
  param.flags = KR_PARAM_MUTATED;
  return param;
}

SchemaSpec InPlaceSpec(SchemaSpec spec) {
  spec.name += "_";
  spec.args[0] = Written(spec.args[0].name);
  spec.results = {Written("")};
  return spec;
}

SchemaSpec OutSpec(SchemaSpec spec) {
  spec.name += ".out";
  spec.args.insert(spec.args.begin(), Written("out"));
  spec.results = {Written("")};
  return spec;
}

SchemaSpec PureSpec(SchemaSpec spec) {
  spec.name += ".pure";
  std::erase_if(spec.results, [](const ParamSpec& result) { return result.is_mutated(); });
  for (ParamSpec& result : spec.results) result.alias = 0;
  for (ParamSpec& arg : spec.args) {
    if (arg.is_mutated()) {
      spec.results.emplace_back().flags = arg.flags & (KR_PARAM_LIST | KR_PARAM_OPTIONAL);
    }
    arg.alias = 0;
    arg.flags &= ~KR_PARAM_MUTATED;
  }
  return spec;
}

void ValidateDerive(const Schema& origin, uint32_t derive) {
  const auto is_one = [](const KrParam& param, KrType other) {
    return (param.type == KR_TYPE_TENSOR || param.type == other) &&
           (param.flags & (KR_PARAM_LIST | KR_PARAM_OPTIONAL)) == 0;
  };
  bool valid = origin.mutated_args == 0 && origin.num_results == 1 &&
               is_one(origin.results[0], KR_TYPE_TENSOR) &&
               (origin.tags & KR_OP_DYNAMIC_SHAPE) == 0;
  if ((derive & KR_DERIVE_IN_PLACE) != 0) {
    valid = valid && origin.num_args > 0 && is_one(origin.args[0], KR_TYPE_OPERAND);
  }
  if ((derive & KR_DERIVE_OUT) != 0) valid = valid && (origin.tags & KR_OP_VIEW) == 0;
  if (!valid) Fail(KR_ERROR_VALUE, "cannot derive such an in-place or out= form of ", origin.text);
}

// Runs the rule of the call's origin.
void InferOrigin(KrCall& call, const KrValue* args, KrValue* results) {
  const DispatchTable& origin = TableOf(call.op->schema->origin);
  const auto& outer = static_cast<const HostCall&>(call);
  HostCall inner(origin, call.device, outer.dtypes);
  inner.symbols = outer.symbols;
  RunRule(origin, inner, args, results);
  call.promoted_args = inner.promoted_args << (call.op->schema->form == KR_FORM_OUT ? 1 : 0);
  call.promoted_dtype = inner.promoted_dtype;
}

void WritingRule(KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  Value result;
  InferOrigin(call, OriginArgs(schema, args), result.Out());
  if ((schema.tags & KR_OP_IN_PLACE_VIEW) == 0) {
    CheckDestination(schema, args[0].as.tensor, result->as.tensor);
  }
  results[0] = Value::Copy(args[0]).Release();
}

void WritingDecomposition(KrCall& call, const KrValue* args, KrValue* results) {
  const KrSchema& schema = *call.op->schema;
  Value result;
  Check(
      Call(schema.origin, OriginArgs(schema, args), schema.origin->schema->num_args, result.Out()));
  CheckDestination(schema, args[0].as.tensor, result->as.tensor);
  CopyInto(args[0].as.tensor, *result);
  results[0] = Value::Copy(args[0]).Release();
}

void InPlaceViewKernel(KrCall& call, const KrValue* args, KrValue* results) {
  Value result;
  Check(Call(call.op->schema->origin, args, call.num_args, result.Out()));
  const KrTensor* view = result->as.tensor;
  SetView(args[0].as.tensor, view->storage, view->layout, view->flags);
  ReleaseValue(results[0]);
  results[0] = Value::Copy(args[0]).Release();
}

// Runs the origin through `run` on `duplicate`s of the written arguments, and arranges the results.
template <typename Duplicate, typename Run>
void RunPure(const KrCall& call, const KrValue* args, KrValue* results, Duplicate duplicate,
             Run run) {
  const auto& origin = static_cast<const Schema&>(*call.op->schema->origin->schema);
  const auto is_written = [&](int i) { return ((origin.mutated_args >> i) & 1) != 0; };
  Arguments copies;
  for (int i = 0; i < origin.num_args; ++i) {
    copies.Append(is_written(i) ? MapTensors(args[i], duplicate) : Value::Copy(args[i]));
  }
  Results made(origin.num_results);
  run(copies.data(), made.data());
  for (int i = 0; i < origin.num_results; ++i) {
    if (origin.results[i].alias < 0) {
      *results++ = made.Take(i).Release();
    } else if ((origin.tags & KR_OP_VIEW) != 0) {
      *results++ = MapTensors(made[i], duplicate).Release();
    }
  }
  for (int i = 0; i < origin.num_args; ++i) {
    if (is_written(i)) *results++ = copies.Take(i).Release();
  }
}

void PureRule(KrCall& call, const KrValue* args, KrValue* results) {
  RunPure(
      call, args, results,
      [](const KrTensor* tensor) -> Value {
        return MakeTensor(tensor->device, MakeLayout(DTypeOf(tensor), ShapeOf(tensor)),
                          KR_STORAGE_NO_DATA);
      },
      [&](const KrValue* copies, KrValue* made) { InferOrigin(call, copies, made); });
  call.promoted_args = 0;
}

void PureKernel(KrCall& call, const KrValue* args, KrValue* results) {
  RunPure(
      call, args, results, [](KrTensor* tensor) -> Value { return RowMajorCopy(tensor); },
      [&](const KrValue* copies, KrValue* made) {
        Check(Call(call.op->schema->origin, copies, call.num_args, made));
      });
}

template <auto Function>
const Kernel* BuiltIn(KrRole role) {
  static const absl::NoDestructor<Kernel> kernel(
      KrKernelDef{0, nullptr, nullptr, role, KR_KERNEL_MAKES_RESULTS | KR_KERNEL_RAW_OPERANDS,
                  KR_ALL_ARGS, 0, 0, kKernel<Function>, nullptr, nullptr, KR_ABI_VERSION});
  return kernel.get();
}

}  // namespace

std::vector<std::shared_ptr<Schema>> DeriveFamily(const KrOpDef& def) {
  const auto origin =
      std::make_shared<Schema>(ParseSchema(def.schema != nullptr ? def.schema : ""), def.tags);
  std::vector<std::shared_ptr<Schema>> family = {origin};
  const auto add = [&](SchemaSpec spec, KrForm form, uint64_t tags) {
    family.push_back(std::make_shared<Schema>(std::move(spec), tags & ~uint64_t{KR_OP_HOST_COPY}));
    family.back()->form = form;
    family.back()->origin = InternOp(origin->spec.name);
    return InternOp(family.back()->spec.name);
  };

  const bool is_view = (origin->tags & KR_OP_VIEW) != 0;
  if (def.derive != 0) ValidateDerive(*origin, def.derive);
  if ((def.derive & KR_DERIVE_IN_PLACE) != 0) {
    origin->in_place = add(InPlaceSpec(origin->spec), KR_FORM_IN_PLACE,
                           def.tags | (is_view ? KR_OP_IN_PLACE_VIEW : 0));
  }
  if ((def.derive & KR_DERIVE_OUT) != 0) {
    origin->out = add(OutSpec(origin->spec), KR_FORM_OUT, def.tags);
  }
  if ((is_view || origin->mutated_args != 0) &&
      (def.tags & (KR_OP_SERVICE | KR_OP_IN_PLACE_VIEW)) == 0) {
    origin->pure = add(PureSpec(origin->spec), KR_FORM_PURE, def.tags);
  }
  return family;
}

std::vector<const Kernel*> BuiltInKernels(const KrSchema& schema) {
  if (schema.form == KR_FORM_PLAIN) return {};
  if (schema.form == KR_FORM_PURE) {
    return {BuiltIn<PureRule>(KR_ROLE_RULE), BuiltIn<PureKernel>(KR_ROLE_DEVICE)};
  }
  return {BuiltIn<WritingRule>(KR_ROLE_RULE),
          (schema.tags & KR_OP_IN_PLACE_VIEW) != 0
              ? BuiltIn<InPlaceViewKernel>(KR_ROLE_DEVICE)
              : BuiltIn<WritingDecomposition>(KR_ROLE_DECOMPOSITION)};
}

const KrValue* WithDTypeForOut(const KrSchema& form, const KrValue* args, KrValue* room) {
  const KrTensor* x = form.num_args > 1 ? TensorOf(args[1]) : nullptr;
  if (x == nullptr || DTypeOf(x) == DTypeOf(args[0].as.tensor)) return args;
  const std::span params(form.args, form.num_args);
  const auto place = std::ranges::find(params, KR_TYPE_DTYPE, &KrParam::type) - params.begin();
  if (place == form.num_args || args[place].tag != KR_NONE) return args;
  const Value service = GetAttribute(form.origin, "dtype_for_out");
  if (service->tag != KR_OP) return args;
  const KrValue dtypes[] = {kr_dtype(DTypeOf(x)), kr_dtype(DTypeOf(args[0].as.tensor))};
  Results chosen(KR_MAX_RESULTS);
  Check(Call(service->as.op, dtypes, 2, chosen.data()));
  if (chosen[0].tag != KR_DTYPE) return args;
  if (args != room) std::copy_n(args, form.num_args, room);
  room[place] = chosen[0];
  return room;
}

void CheckDestination(const KrSchema& form, const KrTensor* destination, const KrTensor* result) {
  if (!CanCastSameKind(DTypeOf(result), DTypeOf(destination))) {
    Fail(KR_ERROR_TYPE, "cannot write a ", DTypeName(DTypeOf(result)),
         " result to a tensor of dtype ", DTypeName(DTypeOf(destination)));
  }
  const bool fits = (form.tags & KR_OP_POINTWISE) != 0
                        ? BroadcastsTo(ShapeOf(result), ShapeOf(destination))
                        : Require(Equal(ShapeOf(result), ShapeOf(destination)));
  if (!fits) {
    Fail(KR_ERROR_VALUE, "cannot write a result of shape ", ShapeOf(result),
         " to a tensor of shape ", ShapeOf(destination));
  }
}

}  // namespace keyrail::core
