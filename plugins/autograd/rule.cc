#include "plugins/autograd/rule.h"

#include "absl/strings/str_split.h"
#include "keyrail/sdk/format.h"
#include "libs/contracts/autograd.h"
#include "libs/op_cache/op_cache.h"
#include "libs/overrides/overrides.h"
#include "plugins/autograd/formulas/formula.h"

namespace keyrail::autograd {
namespace {

constexpr Rule kByDecomposition = {Rule::kDecomposition, ~kResults};

ReadSet DeclaredReads(const KrOp* op) {
  Value names;
  Check(api->attribute_get(op, "derivative_reads", names.Out()));
  if (names->tag == KR_NONE) return ~ReadSet{0};
  if (names->tag != KR_STRING) {
    Fail(KR_ERROR_TYPE, "its attribute derivative_reads must be a str, not ", FormatValue(*names));
  }
  const std::span params(op->schema->args, op->schema->num_args);
  ReadSet reads = 0;
  for (const std::string_view name : absl::StrSplit(StringOf(*names), ' ', absl::SkipEmpty())) {
    const auto param = std::ranges::find(params, name, &KrParam::name);
    if (param == params.end() && name != "results") {
      Fail(KR_ERROR_VALUE, "its attribute derivative_reads names '", name,
           "', which is neither an argument nor 'results'");
    }
    reads |= param != params.end() ? 1U << (param - params.begin()) : kResults;
  }
  return reads;
}

Rule LookUp(const KrOp* op) {
  Value given;
  Check(api->attribute_get(op, "derivative", given.Out()));
  if (given->tag == KR_NONE)
    return HasKernel(op, KR_ROLE_DECOMPOSITION) ? kByDecomposition : Rule();
  if (given->tag != KR_OP) {
    Fail(KR_ERROR_TYPE, "its attribute derivative must be a service, not ", FormatValue(*given));
  }
  // Calling the formula directly saves packing the arguments, and keeps fewer tensors.
  const Formula* formula =
      given->as.op == contracts::kBuiltInDerivative.op() ? FindFormula(op->name) : nullptr;
  if (formula != nullptr) return {Rule::kFormula, 0, formula};
  return {Rule::kService, DeclaredReads(op), nullptr, given->as.op};
}

}  // namespace

ReadSet Rule::ReadsFor(int arg) const { return kind == kFormula ? formula->reads[arg] : reads; }

Rule RuleFor(const KrOp* op, const KrValue* args) {
  const Rule rule = CachedFor<LookUp>(op);
  const bool declines =
      rule.kind == Rule::kFormula && rule.formula->suits != nullptr && !rule.formula->suits(args);
  return declines ? kByDecomposition : rule;
}

}  // namespace keyrail::autograd
