#include "plugins/ops/common/cost.h"

#include <map>
#include <string>

namespace keyrail::ops {
namespace {

constinit const Op kCost("ops::cost");

// By operator. It is filled while the plugin loads, and only read afterwards.
auto& CostFunctions() {
  static auto* const functions = new std::map<std::string, CostFunction, std::less<>>;
  return *functions;
}

void ComputeCost(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrOp* op = args[0].as.op;
  const auto found = CostFunctions().find(std::string_view(op->name));
  if (found == CostFunctions().end()) Fail(KR_ERROR_VALUE, op->name, " has no cost function");
  if (std::ssize(ItemsOf(args[1])) != op->schema->num_args) {
    Fail(KR_ERROR_TYPE, op->name, " has ", op->schema->num_args, " arguments");
  }
  // Cost functions trust their arguments, as kernels do, so the rule has to see them first.
  Results inferred(op->schema->num_results);
  if (KrError* error = api->infer(op, args[1].as.items, nullptr, inferred.data())) {
    if (error->code != KR_ERROR_DATA_DEPENDENT) Throw(error);
    api->error_free(error);
  }
  const Cost cost = found->second(args[1].as.items, inferred.data());
  results[0] = kr_float(cost.flops);
  results[1] = kr_float(cost.matrix_flops);
  if (cost.bytes) results[2] = kr_float(*cost.bytes);
}

double Total(const KrValue& value, bool in_bytes) {
  double total = 0;
  ForEachTensor(value, [&](const KrTensor* tensor) {
    total +=
        static_cast<double>(Size(tensor->numel).Specialize()) * (in_bytes ? tensor->itemsize : 1);
  });
  return total;
}

}  // namespace

void DefineCostService(const Registrar& registrar) {
  registrar.Service(
      "ops::cost(Op op, Any args, Any results) -> (float flops, float matrix_flops, float? bytes)",
      kKernel<ComputeCost>, "The work of one call of a built-in operator.");
}

void SetCost(const Registrar& registrar, const char* op, StatedCost cost) {
  if (const double* flops = std::get_if<double>(&cost)) {
    registrar.Attribute(op, "cost", kr_float(*flops));
  } else if (const CostFunction* function = std::get_if<CostFunction>(&cost)) {
    CostFunctions()[op] = *function;
    registrar.Attribute(op, "cost", kr_op(kCost.get()));
  }
}

double ElementsIn(const KrValue& value) { return Total(value, /*in_bytes=*/false); }
double BytesIn(const KrValue& value) { return Total(value, /*in_bytes=*/true); }

}  // namespace keyrail::ops
