// The ops plugin: every built-in operator's schema, shape rule and decomposition.

#include "plugins/ops/common/definition.h"

namespace keyrail::ops {

void Define(const Registrar& registrar, const Definition& definition) {
  registrar.Define(definition.schema.c_str(), definition.doc, definition.tags, definition.derive);
  const std::string name = Registrar::NameIn(definition.schema);
  if (definition.rule != nullptr) {
    const bool takes_float8 = definition.takes_float8 || definition.generic != nullptr ||
                              HasTag(api->op_find(name.c_str()), KR_OP_VIEW);
    registrar.Register({.op = name.c_str(),
                        .role = KR_ROLE_RULE,
                        .num_args = KR_ALL_ARGS,
                        .dtypes = takes_float8 ? kEveryDType : kArithmeticDTypes,
                        .kernel = definition.rule});
  }
  if (definition.decomposition != nullptr) {
    registrar.Register(KR_ROLE_DECOMPOSITION, name.c_str(), nullptr, definition.decomposition);
  }
  if (definition.generic != nullptr) {
    registrar.DeviceKernel(name.c_str(), nullptr, KR_ALL_ARGS, definition.generic,
                           KR_KERNEL_RAW_OPERANDS | definition.generic_flags);
    SetCost(registrar, name.c_str(), 0.0);  // Copies compute nothing.
  }
  SetCost(registrar, name.c_str(), definition.cost);
  if (definition.autocast != Autocast::kNone) {
    registrar.Attribute(name.c_str(), "autocast",
                        StringValue(definition.autocast == Autocast::kHalf ? "half" : "float32"));
  }
  for (const auto& [attribute, value] : definition.attributes) {
    registrar.Attribute(name.c_str(), attribute, value);
  }
  if (definition.python != nullptr) {
    registrar.Attribute(name.c_str(), "python", StringValue(definition.python));
  }
  if ((definition.derive & KR_DERIVE_IN_PLACE) != 0) {
    registrar.Attribute((name + "_").c_str(), "python", StringValue("Tensor"));
  }
}

namespace {

void Validate(KrCall& /*call*/, const KrValue* args, KrValue* /*results*/) {
  const KrOp* op = args[0].as.op;
  if (op->schema == nullptr || args[1].tag != KR_LIST ||
      std::ssize(ItemsOf(args[1])) != op->schema->num_args) {
    Fail(KR_ERROR_TYPE, "needs a list of all the arguments of ", op->name);
  }
  Results planned(op->schema->num_results);
  Check(api->infer(op, args[1].as.items, nullptr, planned.data()));
}

void Decompose(KrCall& call, const KrValue* args, KrValue* results) {
  // Decompositions trust their arguments, so the rule has to see them first.
  Validate(call, args, results);
  const KrOp* op = args[0].as.op;
  Results made(op->schema->num_results);
  Check(api->decompose(op, args[1].as.items, made.data()));
  results[0] =
      Value::List(made.size(), [&](size_t i) { return made.Take(static_cast<int>(i)); }).Release();
}

}  // namespace
}  // namespace keyrail::ops

KEYRAIL_PLUGIN("ops", registrar) {
  using namespace keyrail::ops;
  DefineCostService(registrar);
  registrar.Service(
      "ops::decompose(Op op, Any args) -> Any", keyrail::kKernel<Decompose>,
      "Checks a call by its shape rule, and then makes the calls of its decomposition "
      "in its place. Gives a list of the results, which may be views.");
  registrar.Service("ops::validate(Op op, Any args) -> ()", keyrail::kKernel<Validate>,
                    "Checks a call by its shape rule, and computes nothing.");
  DefineAttention(registrar);
  DefineCopies(registrar);
  DefineEinsum(registrar);
  DefineFactories(registrar);
  DefineFactorizations(registrar);
  DefineFourier(registrar);
  DefineGroupedProducts(registrar);
  DefineHostReads(registrar);
  DefineIndexing(registrar);
  DefineJoining(registrar);
  DefineLayers(registrar);
  DefineLookups(registrar);
  DefineNormGradients(registrar);
  DefinePadding(registrar);
  DefinePiecewise(registrar);
  DefinePointwise(registrar);
  DefineProducts(registrar);
  DefineQuantized(registrar);
  DefineRandom(registrar);
  DefineRearranging(registrar);
  DefineReductions(registrar);
  DefineReshaping(registrar);
  DefineResizing(registrar);
  DefineScaledProduct(registrar);
  DefineScans(registrar);
  DefineSelection(registrar);
  DefineSorting(registrar);
  DefineViews(registrar);
  DefineWindows(registrar);
}
