#include "plugins/codegen/expressions/map_nodes.h"

#include "keyrail/sdk/call.h"

namespace keyrail::codegen {
namespace {

using MapOperands = std::span<const MapNode::Operand>;

bool IsCopyOperator(std::string_view name) {
  return name == "cast" || name == "copy" || name == "restride";
}

const pointwise::Row* PointwiseRowOf(const KrOp* op) {
  if (!HasTag(op, KR_OP_POINTWISE)) return nullptr;
  const auto* row = std::ranges::find(pointwise::kRows, std::string_view(op->name),
                                      [](const auto& its) { return std::string_view(its.name); });
  return row != std::end(pointwise::kRows) && row->IsOperator() ? row : nullptr;
}

// The dtype in which a predicate compares, or none if a number does not fit it.
KrDType ComparedDType(MapOperands operands) {
  if (operands.size() == 1) return operands[0].dtype;
  Value args[2];
  for (int i = 0; i < 2; ++i) {
    args[i] = operands[i].value.tag != KR_GRAPH_VALUE
                  ? Value::Copy(operands[i].value)
                  : Value(NewTensor(api->device_host(), MakeLayout(operands[i].dtype, {}),
                                    KR_STORAGE_NO_DATA));
  }
  const KrValue borrowed[] = {*args[0], *args[1]};
  Value common;
  api->error_free(api->infer("maximum"_op.get(), borrowed, nullptr, common.Out()));
  return common->tag == KR_TENSOR ? DTypeOf(common->as.tensor) : KrDType{KR_DTYPE_NONE};
}

int AddFormula(Expressions& terms, const MapNode& map, std::span<const int> tensors) {
  const Formula& formula = map.formula;
  absl::InlinedVector<int, 4> operands;
  std::string values;
  KrDType dtypes[3] = {};
  for (int k = 0; k < 3; ++k) {
    values += k < formula.arity ? Concat(", $", k) : ", @(0)";
    if (k >= formula.arity) continue;
    const auto& [value, dtype] = map.arguments[formula.arguments[k]];
    const bool is_tensor = value.tag == KR_GRAPH_VALUE;
    dtypes[k] = is_tensor ? dtype : formula.number_dtypes[k];
    int term = is_tensor ? tensors[value.as.i] : terms.Number(value, dtypes[k]);
    if (formula.is_of_truths) term = terms.As({KR_DTYPE_BOOL}, term);
    operands.push_back(terms.As(formula.type, term));
  }
  const int code = static_cast<int>(formula.map);
  return terms.Add(formula.type,
                   Concat("Evaluate<@, ", code, ">(", code, values, ", ", int{map.result}, ", ",
                          int{dtypes[0]}, ", ", int{dtypes[1]}, ")"),
                   std::move(operands));
}

int AddBatchNormNode(Expressions& terms, const MapNode& map, std::span<const int> tensors) {
  const Type type = ComputeType(map.result);
  std::array<int, 6> operands = {};
  for (int k = 0; k < 5; ++k) {
    const KrValue& value = map.arguments[k].value;
    operands[k] = value.tag == KR_GRAPH_VALUE
                      ? terms.As(type, tensors[value.as.i])
                      : terms.Given(type, k == 3 ? kNoWeightText : kNoBiasText);
  }
  operands[5] = terms.Number(map.arguments[5].value, type.dtype);
  return BatchNormOf(terms, operands);
}

}  // namespace

int BatchNormOf(Expressions& terms, const std::array<int, 6>& operands) {
  const auto [x, mean, variance, weight, bias, eps] = operands;
  const Type type = terms.TypeOf(x);
  const int scale = terms.Add(type, "$0 / ::sqrt($1 + $2)", {weight, variance, eps});
  return terms.Add(type, "($0 - $1) * $2 + $3", {x, mean, scale, bias});
}

int MapNode::AddTo(Expressions& terms, std::span<const int> tensors) const {
  if (kind == Kind::kFormula) return terms.Rounded(AddFormula(terms, *this, tensors), result);
  if (kind == Kind::kBatchNorm)
    return terms.Rounded(AddBatchNormNode(terms, *this, tensors), result);
  return arguments[0].dtype == result ? tensors[0] : terms.Rounded(tensors[0], result);
}

NodeJudge::NodeJudge(fusion::GraphView graph, const KrDevice* device)
    : graph_(graph), device_(device), target_(Target::Of(device)) {}

bool NodeJudge::IsSupported(const KrValue& term) const {
  if (term.tag != KR_GRAPH_VALUE) {
    return term.tag != KR_COMPLEX &&
           std::ranges::all_of(ItemsOf(term), [&](const KrValue& x) { return IsSupported(x); });
  }
  const KrGraphValue value = graph_.ValueAt(term.as.i);
  const KrDType dtype = value.layout.dtype;
  const uint64_t dtypes = target_.backend().driver.dtypes;
  return value.device == device_ && KindOf(dtype) != Kind::kComplex &&
         target_.dialect().Has(dtype) &&
         ((dtypes != 0 ? dtypes : kArithmeticDTypes) & KR_DTYPE_BIT(dtype)) != 0;
}

bool NodeJudge::IsLeftToUs(const KrOp* op) {
  if (const auto found = left_to_us_.find(op); found != left_to_us_.end()) return found->second;
  const std::string_view name = op->name;
  // These end in `strided_copy`.
  const bool copies = IsCopyOperator(name) || name == "concat";
  const bool is_left =
      !HasOwnKernel(op, device_) && (!copies || IsLeftToUs("strided_copy"_op.get()));
  return left_to_us_[op] = is_left;
}

bool NodeJudge::MayTake(const KrGraphNode& node, int known_args) {
  const KrSchema& schema = *node.op->schema;
  for (int i = 0; i < schema.num_args; ++i) {
    if (!IsSupported(node.args[i])) return false;
    if (i >= known_args && !Identical(node.args[i], schema.args[i].default_value)) return false;
  }
  const auto is_supported = [&](const KrValue& result) { return IsSupported(result); };
  return std::all_of(node.results, node.results + schema.num_results, is_supported) &&
         IsLeftToUs(node.op);
}

bool NodeJudge::FindFormula(const pointwise::Row& row, const KrOp* op, MapNode& map) const {
  using enum pointwise::Map;
  const MapOperands operands = MapOperands(map.arguments).first(row.arity);
  KrCall call = {.op = op, .promoted_dtype = map.result};
  if (row.typing == pointwise::kPredicate) call.promoted_dtype = ComparedDType(operands);
  if (call.promoted_dtype == KR_DTYPE_NONE) return false;
  KrValue args[3] = {};
  KrDType dtypes[3] = {};
  for (size_t i = 0; i < map.arguments.size(); ++i) {
    const KrValue& value = args[i] = map.arguments[i].value;
    dtypes[i] = map.arguments[i].dtype;
    call.promoted_args |= (value.tag != KR_NONE ? 1U : 0U) << i;
    // The rule drops a bound that no element can pass.
    const bool is_integer = value.tag == KR_INT || value.tag == KR_UINT;
    if (row.map == kClip && is_integer && IsInteger(map.result) &&
        !IntegerFits(value, map.result)) {
      return false;
    }
  }
  // A negative exponent has to raise an error.
  const bool may_raise =
      row.map == kPow && KindOf(map.result) == Kind::kSigned &&
      (args[1].tag == KR_GRAPH_VALUE || (args[1].tag == KR_INT && args[1].as.i < 0));
  if (may_raise) return false;
  map.formula = FormulaOf(row, call, args, dtypes);
  const bool needs_float64 = row.map == kLgamma || row.map == kDigamma;
  return target_.dialect().Has(needs_float64 ? KrDType{KR_DTYPE_FLOAT64} : map.formula.type.dtype);
}

std::optional<MapNode> NodeJudge::AsMap(const KrGraphNode& node) {
  const std::string_view name = node.op->name;
  const pointwise::Row* row = PointwiseRowOf(node.op);
  MapNode map = {MapNode::Kind::kFormula};
  int count = row != nullptr ? row->NumArgs() : 0;
  if (name == "batch_norm") map.kind = MapNode::Kind::kBatchNorm, count = 6;
  if (IsCopyOperator(name)) map.kind = MapNode::Kind::kCopy, count = name == "copy" ? 1 : 2;
  if (count == 0 || node.results[0].tag != KR_GRAPH_VALUE || !MayTake(node, count)) return {};
  map.result = graph_.ValueAt(node.results[0].as.i).layout.dtype;
  int64_t tensors = 0;
  for (const KrValue& arg : std::span(node.args, map.kind == MapNode::Kind::kCopy ? 1 : count)) {
    MapNode::Operand& operand = map.arguments.emplace_back(MapNode::Operand{arg, KR_DTYPE_NONE});
    if (arg.tag != KR_GRAPH_VALUE) continue;
    operand.dtype = graph_.ValueAt(arg.as.i).layout.dtype;
    operand.value.as.i = tensors++;
  }
  if (row == nullptr) return map;
  if (!FindFormula(*row, node.op, map)) return {};
  map.arguments.resize(row->arity);
  return map;
}

}  // namespace keyrail::codegen
