#include "plugins/cpu/fusion/method.h"

#include <algorithm>

#include "plugins/cpu/fusion/overrides.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/nn/rms_row.h"
#include "plugins/cpu/reduce/product.h"

namespace keyrail::cpu {
namespace {

template <KrDType kDType>
void Standardize(void* out, const void* const* in, uint32_t repeated, int64_t count) {
  ActiveLoops().layer[kDType].standardize(out, in[0], in + 1, repeated != 0, count);
}

template <auto kLoop>
void SoftmaxRow(KrDType dtype, void* out, const void* const* in, double /*eps*/, int64_t count) {
  (ActiveLoops().layer[dtype].*kLoop)(out, in[0], count);
}

void LayerNormRow(KrDType dtype, void* out, const void* const* in, double eps, int64_t count) {
  ActiveLoops().layer[dtype].layer_norm(out, in[0], in[1], in[2], eps, count);
}

void RmsNormRow(KrDType dtype, void* out, const void* const* in, double eps, int64_t count) {
  const auto loop = dtype == KR_DTYPE_FLOAT32 ? NormalizeByRms<float> : NormalizeByRms<double>;
  loop(out, in[0], in[1], eps, count);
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

int OperandNumber(const Operation& operation, const KrValue& arg) {
  const auto found = std::ranges::find(operation.operands, arg.as.i, &fusion::Argument::value);
  return static_cast<int>(found - operation.operands.begin());
}

std::optional<ChainOp> ChainOpOf(const Method& method, KrDType result) {
  constexpr std::pair<Map, ChainOp> kChained[] = {
      {Map::kAdd, ChainOp::kAdd},           {Map::kSubtract, ChainOp::kSubtract},
      {Map::kMultiply, ChainOp::kMultiply}, {Map::kDivide, ChainOp::kDivide},
      {Map::kMaximum, ChainOp::kMaximum},   {Map::kMinimum, ChainOp::kMinimum},
      {Map::kSqrt, ChainOp::kSqrt},         {Map::kNegative, ChainOp::kNegate},
      {Map::kAbs, ChainOp::kAbs},           {Map::kRelu, ChainOp::kRelu}};
  if (result != KR_DTYPE_FLOAT32 && result != KR_DTYPE_FLOAT64) return {};
  const auto runs = [&](Map map) { return method.loop == ActiveLoops().map(map, result); };
  const std::vector<Method::Input>& in = method.inputs;
  if (runs(Map::kMultiply) && in[0].operand >= 0 && in[0].operand == in[1].operand) {
    return ChainOp::kSquare;
  }
  if (runs(Map::kPow) && in[1].operand < 0 && in[1].number == NumberOf(kr_int(2), result)) {
    return ChainOp::kSquare;
  }
  for (const auto& [map, op] : kChained) {
    if (runs(map)) return op;
  }
  return {};
}

bool FollowKernel(const PointwiseKernel& kernel, const Operation& operation,
                  const KrGraphNode& node, Method& method) {
  const KrSchema& schema = *node.op->schema;
  Arguments args;
  uint32_t given = 0;
  for (int i = 0; i < schema.num_args; ++i) {
    const KrValue& arg = node.args[i];
    if (i >= kernel.row.NumArgs() && !Identical(arg, schema.args[i].default_value)) return false;
    args.Append(arg.tag == KR_GRAPH_VALUE
                    ? Value(StandIn(operation.operands[OperandNumber(operation, arg)].layout.dtype))
                    : Value::Copy(arg));
    given |= (arg.tag != KR_NONE ? 1U : 0U) << i;
  }
  Value result = StandIn(method.computed);
  KrValue results[] = {*result};
  Recipe recipe;
  KrCall call = {.op = node.op,
                 .data = &recipe,
                 .promoted_args = given,
                 .promoted_dtype = PromotedDType(kernel.row, args.data(), method.computed)};
  if (call.promoted_dtype == KR_DTYPE_NONE) return false;
  if (KrError* failure = kernel.kernel(&call, args.data(), results)) {
    Error error(failure);
    if (error.code() == KR_ERROR_DECLINED) return false;
    Throw(error.Release());
  }

  method.loop = recipe.loop;
  method.cost = recipe.cost;
  method.computed = recipe.operands[0].wanted();
  for (const Operand& operand : std::span(recipe.operands).subspan(1)) {
    Method::Input& input = method.inputs.emplace_back(Method::Input{-1, operand.wanted()});
    if (operand.tensor() == nullptr) {
      CopyMatrix(Matrix::Dense(input.number.bytes, input.wanted, 1, 1),
                 Matrix::Dense(operand.data(), operand.dtype(), 1, 1));
    } else {
      const auto arg = std::ranges::find(args.span(), operand.tensor(), TensorOf);
      input.operand = OperandNumber(operation, node.args[arg - args.span().begin()]);
    }
  }
  if (method.loop != nullptr) method.chain = ChainOpOf(method, operation.layout.dtype);
  return true;
}

bool FollowBatchNorm(std::span<const KrValue> args, Method& method) {
  if (args.size() != 6 || KindOf(method.computed) != Kind::kFloat) return false;
  method.computed = ComputeDType(method.computed);
  method.loop = method.computed == KR_DTYPE_FLOAT32 ? Standardize<KR_DTYPE_FLOAT32>
                                                    : Standardize<KR_DTYPE_FLOAT64>;
  method.norm_parameters.assign(args.begin() + 1, args.end());
  method.inputs.push_back({0, method.computed});
  return true;
}

bool FollowRow(std::string_view name, const Operation& operation, std::span<const KrValue> args,
               Method& method) {
  if (KindOf(method.computed) != Kind::kFloat) return false;
  method.computed = ComputeDType(method.computed);
  size_t tensors = 1;
  method.cost = 3;
  if (name == "layer_norm") {
    method.row = LayerNormRow;
    method.eps = args[3].as.f;
    tensors = 3;
  } else if (name == "rms_norm") {
    method.row = RmsNormRow;
    method.eps = RmsEpsilon(args[2], method.computed);
    tensors = 2;
  } else {
    method.row =
        name == "softmax" ? SoftmaxRow<&LayerLoops::softmax> : SoftmaxRow<&LayerLoops::log_softmax>;
    method.cost = 8;
  }
  for (const KrValue& arg : args.first(tensors)) {
    const int operand = arg.tag == KR_NONE ? -1 : OperandNumber(operation, arg);
    method.inputs.push_back({operand, method.computed});
  }
  return args.size() == tensors + 1;
}

bool FollowReduction(std::string_view name, const Operation& operation,
                     std::span<const KrValue> args, bool may_round, Method& method) {
  const KrLayout& in = operation.space();
  const bool has_dtype = name == "sum" || name == "mean" || name == "prod";
  KrDType terms = operation.layout.dtype;
  if (name == "max" || name == "any") method.fold = Fold::kMax;
  if (name == "min" || name == "all") method.fold = Fold::kMin;
  if (name == "argmax") method.fold = Fold::kArgMax;
  if (name == "argmin") method.fold = Fold::kArgMin;
  if (Locates(method.fold)) terms = in.dtype;
  if (name == "count_nonzero") terms = KR_DTYPE_BOOL;
  if (operation.is_spread) terms = ComputeDType(terms);
  if (name == "prod") method.fold_loops = ProductLoops(terms);
  method.average = name == "mean";
  method.computed = FoldDType(method.fold, terms);
  method.inputs.push_back({0, terms});
  // Even an extreme depends on the order, when it is a zero that comes with both signs.
  // The order of a product decides whether it overflows, and so whether a zero makes it NaN.
  if ((!may_round || name == "prod") && IsInexact(terms) && !Locates(method.fold)) {
    method.order = OrderOfReduce(method.fold, in, operation.dims, terms);
  }
  if (operation.is_spread) {
    if (args.size() != 5) return false;
    int64_t count = 1;
    for (int i = 0; i < in.ndim; ++i) count *= Has(operation.dims, i) ? in.shape[i] : 1;
    method.spread = {count, static_cast<double>(count) - args[2].as.f, name == "std"};
    return IsInexact(terms) && method.spread->freedom > 0;
  }
  return args.size() == (has_dtype ? 4 : 3) && (!method.average || IsInexact(terms));
}

}  // namespace

Number NumberOf(const KrValue& value, KrDType dtype) {
  Number number = {};
  StoreElement(value, dtype, number.bytes);
  return number;
}

MethodFinder::Known MethodFinder::Classify(const KrOp* op) {
  const std::string_view name = op->name;
  // The host withholds most overridden nodes, but knows neither whose compiler this is nor that a
  // cast ends in `strided_copy`.
  const auto copies_here = [] {
    return KernelOwnerOf("strided_copy"_op.get()) == KernelOwner::kThisPlugin;
  };
  const KernelOwner owner = KernelOwnerOf(op);
  if (name == "cast" || name == "copy" || name == "restride") {
    return {.is_ours = owner == KernelOwner::kNobody && copies_here()};
  }
  Known known = {owner == KernelOwner::kThisPlugin && (name != "concat" || copies_here())};
  if (!HasTag(op, KR_OP_POINTWISE)) return known;
  for (const PointwiseKernel& kernel : PointwiseKernels()) {
    if (name == kernel.row.name) return {known.is_ours, &kernel};
  }
  return {};
}

std::optional<Method> MethodFinder::Find(const Operation& operation, const KrGraphNode& node) {
  auto entry = known_.find(node.op);
  if (entry == known_.end()) entry = known_.emplace(node.op, Classify(node.op)).first;
  const auto [is_ours, kernel] = entry->second;
  // Complex loops have no vector code, so memory is not what holds them back.
  const auto is_complex = [](const auto& x) { return KindOf(x.layout.dtype) == Kind::kComplex; };
  const std::span<const KrValue> args(node.args, node.op->schema->num_args);
  if (!is_ours || is_complex(operation) || std::ranges::any_of(operation.operands, is_complex) ||
      std::ranges::any_of(operation.parameters, is_complex) ||
      std::ranges::any_of(args, [](const KrValue& arg) { return arg.tag == KR_COMPLEX; })) {
    return {};
  }
  const std::string_view name = node.op->name;
  Method method = {.computed = operation.layout.dtype};
  bool is_known = true;
  if (kernel != nullptr) {
    is_known = FollowKernel(*kernel, operation, node, method);
  } else if (name == "batch_norm") {
    is_known = FollowBatchNorm(args, method);
  } else if (operation.kind == Operation::Kind::kRow) {
    is_known = FollowRow(name, operation, args, method);
  } else if (operation.kind == Operation::Kind::kReduction) {
    is_known = FollowReduction(name, operation, args, may_round_, method);
  } else {
    method.inputs.push_back({0, method.computed});
  }
  if (!is_known) return {};
  return method;
}

}  // namespace keyrail::cpu
