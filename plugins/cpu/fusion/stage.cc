#include "plugins/cpu/fusion/stage.h"

#include <algorithm>

#include "plugins/cpu/fusion/overrides.h"
#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {
namespace {

// Fusing smaller nodes would save less than it costs to compile them.
constexpr int64_t kFewestElements = 4096;

template <KrDType kDType>
void Standardize(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  ActiveLoops().layer[kDType].standardize(out, in[0], in + 1, repeated != 0, count);
}

// A tensor that has only a dtype.
Tensor StandIn(KrDType dtype) {
  return NewTensor(api->device_host(), MakeLayout(dtype, {}), KR_STORAGE_NO_DATA);
}

// What the rule would say, or none if it takes more than the dtypes to tell.
KrDType PromotedDType(const pointwise::Row& row, const KrValue* args, KrDType result) {
  if (row.typing == pointwise::kPredicate) {
    if (row.arity == 1) return DTypeOf(args[0].as.tensor);
    Value common;
    api->error_free(api->infer("maximum"_op.get(), args, nullptr, common.Out()));
    return common->tag == KR_TENSOR ? DTypeOf(common->as.tensor) : KR_DTYPE_NONE;
  }
  // An integer power checks its data, and a float one picks its method by how the exponents lie.
  if (row.map == Map::kPow && (IsInteger(result) || args[1].tag == KR_TENSOR)) return KR_DTYPE_NONE;
  const auto is_out_of_range = [&](const KrValue& bound) {
    return (bound.tag == KR_INT || bound.tag == KR_UINT) && !IntegerFits(bound, result);
  };
  if (row.map == Map::kClip && IsInteger(result) &&
      std::any_of(args + 1, args + 3, is_out_of_range)) {
    return KR_DTYPE_NONE;
  }
  return result;
}

}  // namespace

StageMaker::Known StageMaker::Classify(const KrOp* op) {
  const std::string_view name = op->name;
  if (name == "cast" || name == "copy" || name == "restride") {
    // The host withholds most overridden nodes, but knows neither whose compiler this is nor that a
    // cast ends in `strided_copy`.
    const bool is_ours = KernelOwnerOf(op) == KernelOwner::kNobody &&
                         KernelOwnerOf("strided_copy"_op.get()) == KernelOwner::kThisPlugin;
    return {is_ours ? Form::kCopy : Form::kOther};
  }
  if (name == "batch_norm")
    return {KernelOwnerOf(op) == KernelOwner::kThisPlugin ? Form::kBatchNorm : Form::kOther};
  for (const PointwiseKernel& kernel : PointwiseKernels()) {
    if (name == kernel.row.name && KernelOwnerOf(op) == KernelOwner::kThisPlugin)
      return {Form::kPointwise, &kernel};
  }
  return {};
}

bool StageMaker::FillFromKernel(const PointwiseKernel& kernel, const KrGraphNode& node,
                                Stage& stage) const {
  const KrSchema& schema = *node.op->schema;
  Arguments args;
  uint32_t given = 0;
  for (int i = 0; i < schema.num_args; ++i) {
    const KrValue& arg = node.args[i];
    if (i >= kernel.row.NumArgs() && !Identical(arg, schema.args[i].default_value)) return false;
    args.Append(arg.tag == KR_GRAPH_VALUE ? Value(StandIn(graph_.ValueAt(arg.as.i).layout.dtype))
                                          : Value::Copy(arg));
    given |= (arg.tag != KR_NONE ? 1U : 0U) << i;
  }
  Value result = StandIn(stage.computed);
  KrValue results[] = {*result};
  Recipe recipe;
  KrCall call = {.op = node.op,
                 .data = &recipe,
                 .promoted_args = given,
                 .promoted_dtype = PromotedDType(kernel.row, args.data(), stage.computed)};
  if (call.promoted_dtype == KR_DTYPE_NONE) return false;
  if (KrError* failure = kernel.kernel(&call, args.data(), results)) {
    Error error(failure);
    if (error.code() == KR_ERROR_DECLINED) return false;
    Throw(error.Release());
  }

  stage.loop = recipe.loop;
  stage.cost = recipe.cost;
  stage.computed = recipe.operands[0].wanted();
  for (const Operand& operand : std::span(recipe.operands).subspan(1)) {
    Stage::Input& input = stage.inputs.emplace_back(Stage::Input{kNoValue, operand.wanted()});
    if (operand.tensor() == nullptr) {
      CopyMatrix(Matrix::Dense(input.number.bytes, input.wanted, 1, 1),
                 Matrix::Dense(operand.data(), operand.dtype(), 1, 1));
    } else {
      const auto arg = std::ranges::find(args.span(), operand.tensor(), TensorOf);
      input.value = static_cast<int32_t>(node.args[arg - args.span().begin()].as.i);
    }
  }
  return true;
}

std::optional<Stage> StageMaker::Make(int32_t index, const KrGraphNode& node) {
  const KrSchema& schema = *node.op->schema;
  if (!graph_.IsFree(index, node) || schema.num_results != 1 ||
      HasTag(node.op, KR_OP_VIEW | KR_OP_MUTATES) || node.results[0].tag != KR_GRAPH_VALUE) {
    return {};
  }
  const auto result = static_cast<int32_t>(node.results[0].as.i);
  const KrGraphValue value = graph_.ValueAt(result);
  const KrLayout& layout = value.layout;
  if (CountElements(layout) < kFewestElements) return {};
  auto entry = known_.find(node.op);
  if (entry == known_.end()) entry = known_.emplace(node.op, Classify(node.op)).first;
  const auto [form, kernel] = entry->second;
  if (form == Form::kOther) return {};
  Stage stage = {index, result, value.last_use, nullptr, 1, layout.dtype};
  // Complex loops have no vector code, so memory is not what holds them back.
  if (KindOf(layout.dtype) == Kind::kComplex) return {};
  for (const KrValue& arg : std::span(node.args, schema.num_args)) {
    if (arg.tag == KR_COMPLEX) return {};
    if (arg.tag != KR_GRAPH_VALUE) continue;
    if (KindOf(graph_.ValueAt(arg.as.i).layout.dtype) == Kind::kComplex) return {};
    stage.reads.push_back(static_cast<int32_t>(arg.as.i));
  }
  if (form == Form::kPointwise) {
    if (!FillFromKernel(*kernel, node, stage)) return {};
    return stage;
  }
  if (form == Form::kBatchNorm) {
    constexpr int kNumArgs = 6;
    if (schema.num_args != kNumArgs || KindOf(layout.dtype) != Kind::kFloat) return {};
    stage.computed = ComputeDType(layout.dtype);
    stage.loop = stage.computed == KR_DTYPE_FLOAT32 ? Standardize<KR_DTYPE_FLOAT32>
                                                    : Standardize<KR_DTYPE_FLOAT64>;
    stage.norm_parameters.assign(node.args + 1, node.args + kNumArgs);
  }
  stage.inputs.push_back({static_cast<int32_t>(node.args[0].as.i), stage.computed});
  return stage;
}

}  // namespace keyrail::cpu
