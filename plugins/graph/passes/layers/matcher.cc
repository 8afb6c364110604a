#include "plugins/graph/passes/layers/matcher.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "keyrail/sdk/element.h"
#include "libs/symbolic/arithmetic.h"
#include "plugins/graph/passes/equal_sizes.h"
#include "plugins/graph/passes/passes.h"

namespace keyrail::graph {
namespace {

// How many casts and views may stand between a number and its use.
constexpr int kDeepestConstant = 8;

std::optional<double> RealOf(const KrValue& number) {
  if (number.tag < KR_BOOL || number.tag > KR_FLOAT) return {};
  return NumberAs<double>(number);
}

KrSize SizeOfTerm(const Term& term) {
  return term.tag == kExpression ? ExpressionSize(static_cast<ExpressionId>(term.as.i)) : term.as.i;
}

bool Calls(const Graph& graph, std::initializer_list<const char*> ops) {
  std::vector<const KrOp*> found;
  for (const char* name : ops) found.push_back(api->op_find(name));
  return std::ranges::any_of(graph.nodes,
                             [&](const Node& node) { return std::ranges::count(found, node.op); });
}

}  // namespace

bool HasUnitSteps(const Term& indices) {
  return std::ranges::all_of(TermsIn(indices), [](const Term& index) {
    if (index.tag != KR_SLICE) return index.tag != kOpenSlice;
    return index.as.items[2].tag == KR_NONE || Same(index.as.items[2], kr_int(1));
  });
}

std::optional<double> RoundedTo(KrDType dtype, std::optional<double> number) {
  if (!number) return {};
  double element[2];
  StoreElement(kr_float(*number), dtype, element);
  return RealOf(*LoadElement(dtype, element));
}

Matcher::Matcher(const Graph& graph)
    : graph_(graph),
      effects_(graph),
      examples_(graph),
      larger_examples_(graph),
      rewriter_(graph),
      equal_sizes_(FindEqualSizes(graph)),
      uses_(graph.values.size()) {
  for (ExpressionId id = 0; id < std::ssize(graph.expressions); ++id) {
    const Expression& expression = graph.expressions[id];
    if (expression.op != KR_SYM_VARIABLE) continue;
    const KrValue& recorded = graph.variables[expression.a.as.i].example;
    const KrValue example = recorded.tag != KR_NONE ? recorded : kr_int(2);
    examples_.Bind(id, example);
    // Scaling them all alike keeps most of the relations between them.
    const bool scales = example.tag == KR_INT && example.as.i >= 0 && example.as.i <= INT32_MAX;
    larger_examples_.Bind(id, scales ? kr_int(3 * std::max<int64_t>(example.as.i, 1)) : example);
  }
  const auto use = [&](ValueId id) { ++uses_[id]; };
  ForEachReference(graph.outputs, use);
  int32_t last_write = kNobody;
  for (const Node& node : graph.nodes) {
    ForEachReference(node.args, use);
    last_writes_.push_back(last_write);
    if (HasTag(node.op, KR_OP_MUTATES)) last_write = static_cast<int32_t>(last_writes_.size() - 1);
  }
}

Object Matcher::Apply(const Graph& graph, Rule rule) { return Matcher(graph).Run(rule); }

Object Matcher::Run(Rule rule) {
  std::vector<bool> replaced(graph_.nodes.size());
  for (root_ = static_cast<int32_t>(graph_.nodes.size()); root_-- > 0;) {
    const Node& node = graph_.nodes[root_];
    if (replaced[root_] || node.results.size() != 1 || !IsTensor(node.results[0])) continue;
    opened_.clear();
    trusted_.clear();
    earliest_ = root_;
    const auto earlier_calls = std::ssize(calls_);
    if (!rule(*this, node.results[0])) continue;
    const auto is_custom = [&](const auto& call) {
      return custom_.Has(call.second.op, InfoOf(node.results[0]).device);
    };
    if (std::any_of(calls_.begin() + earlier_calls, calls_.end(), is_custom)) {
      calls_.resize(earlier_calls);
      continue;
    }
    for (const int32_t index : opened_) replaced[index] = true;
    for (const int32_t index : trusted_) rewriter_.NoteChanged(graph_.nodes[index]);
  }
  if (calls_.empty()) return nullptr;

  std::ranges::stable_sort(calls_, {}, &std::pair<int32_t, Call>::first);
  auto next = calls_.begin();
  for (int32_t index = 0; index < std::ssize(graph_.nodes); ++index) {
    // Another formula may have peeked into a node that this one replaces, so those stay for now.
    if (next == calls_.end() || next->first != index) rewriter_.Add(graph_.nodes[index]);
    for (; next != calls_.end() && next->first == index; ++next) {
      const Call& call = next->second;
      rewriter_.AddCall(call.op, call.args, call.result, InfoOf(Reference(call.result)));
    }
  }
  return rewriter_.Finish();
}

bool Matcher::Trusts(int32_t index) const {
  if (custom_.Has(graph_, graph_.nodes[index])) return false;
  trusted_.push_back(index);
  return true;
}

const ValueInfo& Matcher::InfoOf(const Term& tensor) const {
  const auto id = static_cast<size_t>(tensor.as.i);
  return id < graph_.values.size() ? graph_.values[id] : new_values_[id - graph_.values.size()];
}

KrSize Matcher::Canonical(KrSize size) const {
  return kr_size_is_symbolic(size) ? equal_sizes_[TermOfSize(size).as.i] : size;
}

Shape Matcher::ShapeOf(const Term& tensor) const {
  Shape shape;
  for (const KrSize size : InfoOf(tensor).shape()) shape.push_back(Canonical(size));
  return shape;
}

double Matcher::ExampleOf(KrSize size) {
  try {
    return RealOf(examples_.Evaluate(TermOfSize(size))).value_or(0);
  } catch (const Error& error) {
    if (error.code() == KR_ERROR_MEMORY) throw;
    return 0;
  }
}

bool Matcher::IsSize(const Term& term, KrSize size) const {
  if (term.tag == kExpression) return Canonical(SizeOfTerm(term)) == size;
  return term.tag == KR_INT && term.as.i == size && size >= 0;
}

bool Matcher::AreAlike(const Term& a, const Term& b) const {
  return IsTensor(a) && IsTensor(b) && KindOf(DTypeOf(a)) == Kind::kFloat &&
         DTypeOf(a) == DTypeOf(b) && InfoOf(a).device == InfoOf(b).device;
}

// Pointwise results are dense, in an order of axes that the guards fix. So one set of sizes tells,
// unless an axis that varies has under two elements there, and so could lie anywhere.
bool Matcher::IsRowMajor(const Term& tensor) {
  const Shape shape = ShapeOf(tensor);
  const auto shows_it = [&](Bindings& sample) {
    const auto number = [&](KrSize size) {
      return RealOf(sample.Evaluate(TermOfSize(size))).value_or(0);
    };
    double step = 1;
    for (size_t i = shape.size(); i-- > 0;) {
      if (shape[i] == 1) continue;
      if (number(shape[i]) < 2 || number(InfoOf(tensor).strides()[i]) != step) return false;
      step *= number(shape[i]);
    }
    return true;
  };
  try {
    return shows_it(examples_) || (HasShortAxis(shape) && shows_it(larger_examples_));
  } catch (const Error& error) {
    if (error.code() == KR_ERROR_MEMORY) throw;
    return false;
  }
}

bool Matcher::HasShortAxis(const Shape& shape) {
  return std::ranges::any_of(shape, [&](KrSize size) {
    return kr_size_is_symbolic(size) && RealOf(examples_.Evaluate(TermOfSize(size))) < 2;
  });
}

bool Matcher::IsLastAxis(const Term& axis, const Term& tensor) const {
  if (axis.tag == KR_NONE) return RankOf(tensor) == 1;
  const Term& only = axis.tag == KR_LIST && axis.count == 1 ? axis.as.items[0] : axis;
  return RankOf(tensor) > 0 && only.tag == KR_INT &&
         (only.as.i == -1 || only.as.i == RankOf(tensor) - 1);
}

std::optional<double> Matcher::NumberOf(const Term& given) {
  std::vector<KrDType> roundings;
  std::optional<double> number;
  Term term = given;
  while (IsTensor(term) && !number) {
    if (roundings.size() == kDeepestConstant || !effects_.On(term.as.i).IsFixed()) return {};
    roundings.push_back(DTypeOf(term));
    const ValueInfo& info = InfoOf(term);
    if (info.producer == kNobody) {
      const Source& source = graph_.sources[info.source];
      const KrTensor* data = source.tensor.get();
      if (source.kind != Source::Kind::kLiteral || data->numel != 1 || !IsHostBlock(data))
        return {};
      number = RealOf(*LoadElement(info.layout.dtype, kr_tensor_data(data)));
      if (!number) return {};
      continue;
    }
    if (!Trusts(info.producer)) return {};
    const Node& node = graph_.nodes[info.producer];
    const std::string_view op = node.op->name;
    if (op == "zeros" || op == "ones") {
      number = op == "ones" ? 1 : 0;
    } else if (op == "full") {
      term = node.args[1];
    } else if (op == "literal" || op == "cast" || op == "copy" || op == "transfer" ||
               op == "view" || op == "broadcast_to" || op == "unsqueeze") {
      term = node.args[0];
    } else {
      return {};
    }
  }
  if (!number) number = RealOf(term);
  for (; !roundings.empty(); roundings.pop_back()) number = RoundedTo(roundings.back(), number);
  return number;
}

bool Matcher::IsPositive(const Term& term, int depth) const {
  if (term.tag != kExpression) return RealOf(term) > 0;
  if (depth == 0) return false;
  const KrSize size = Canonical(SizeOfTerm(term));
  if (size > 0) return true;
  for (const ExpressionId condition : graph_.conditions) {
    const auto& [op, bound, bounded] = graph_.expressions[condition];
    const std::optional<double> least = IsSize(bounded, size) ? RealOf(bound) : std::nullopt;
    if ((op == KR_SYM_LESS_EQUAL && least > 0) || (op == KR_SYM_LESS && least >= 0)) return true;
  }
  const auto& [op, a, b] = graph_.expressions[term.as.i];
  if (op == KR_SYM_MAX) return IsPositive(a, depth - 1) || IsPositive(b, depth - 1);
  // A large power could round to zero.
  if (op == KR_SYM_POWER) return std::abs(RealOf(b).value_or(2)) <= 1 && IsPositive(a, depth - 1);
  return (op == KR_SYM_ADD || op == KR_SYM_MULTIPLY || op == KR_SYM_DIVIDE || op == KR_SYM_MIN) &&
         IsPositive(a, depth - 1) && IsPositive(b, depth - 1);
}

const Term* Matcher::Inspect(const Term& term, std::string_view op) const {
  const int32_t producer = IsTensor(term) ? InfoOf(term).producer : kNobody;
  if (producer == kNobody || graph_.nodes[producer].op->name != op) return nullptr;
  const Node& node = graph_.nodes[producer];
  // It has to be still what the node made of its arguments. A view follows writes to its base.
  const Effects::OfStorage& storage = effects_.On(static_cast<ValueId>(term.as.i));
  const bool holds = HasTag(node.op, KR_OP_VIEW) ? !storage.relaid : storage.IsFixed();
  return (holds || producer == root_) && Trusts(producer) ? node.args.data() : nullptr;
}

const Term* Matcher::Peek(const Term& term, std::string_view op) {
  const Term* args = Inspect(term, op);
  if (args != nullptr && !HasTag(graph_.nodes[InfoOf(term).producer].op, KR_OP_VIEW)) {
    earliest_ = std::min(earliest_, InfoOf(term).producer);
  }
  return args;
}

const Term* Matcher::Open(const Term& term, std::string_view op) {
  const Term* args = Peek(term, op);
  if (args != nullptr) opened_.push_back(InfoOf(term).producer);
  return args;
}

Term Matcher::Untransposed(const Term& term) {
  const int rank = RankOf(term);
  std::vector<int64_t> exchanged(rank);
  std::iota(exchanged.begin(), exchanged.end(), 0);
  std::swap(exchanged[rank - 1], exchanged[rank - 2]);
  const auto from_front = [&](const Term& axis) { return (axis.as.i + rank) % rank; };
  if (const Term* args = Peek(term, "swapaxes")) {
    const bool matches = args[1].tag == KR_INT && args[2].tag == KR_INT &&
                         from_front(args[1]) + from_front(args[2]) == 2 * rank - 3;
    return matches ? args[0] : kr_none();
  }
  const Term* args = Peek(term, "transpose");
  const bool matches =
      args != nullptr &&
      (args[1].tag == KR_NONE ? rank == 2
                              : std::ranges::equal(ItemsOf(args[1]), exchanged, {}, from_front));
  return matches ? args[0] : kr_none();
}

bool Matcher::IsReplaceable(std::span<const Term> inputs) {
  std::ranges::sort(opened_);
  opened_.erase(std::unique(opened_.begin(), opened_.end()), opened_.end());
  if (last_writes_[root_] > earliest_) return false;
  for (const int32_t index : opened_) {
    if (index == root_) continue;
    const Term& made = graph_.nodes[index].results[0];
    int32_t inner_uses = 0;
    for (const int32_t user : opened_) {
      ForEachReference(graph_.nodes[user].args, [&](ValueId id) { inner_uses += id == made.as.i; });
    }
    const auto is_made = [&](const Term& input) { return Same(input, made); };
    if (inner_uses != uses_[made.as.i] || std::ranges::any_of(inputs, is_made)) return false;
  }
  const KrDevice* device = InfoOf(graph_.nodes[root_].results[0]).device;
  return std::ranges::all_of(inputs, [&](const Term& input) {
    return !IsTensor(input) || InfoOf(input).device == device;
  });
}

Term Matcher::Declare(const Op& op, std::initializer_list<Term> args, KrDType dtype,
                      const Shape& shape, const Shape& strides) {
  const std::span<KrSize> sizes = rewriter_.graph().Allocate<KrSize>(2 * shape.size());
  std::ranges::copy(strides, std::ranges::copy(shape, sizes.begin()).out);
  const auto ndim = static_cast<int32_t>(shape.size());
  const auto id = static_cast<ValueId>(graph_.values.size() + new_values_.size());
  new_values_.push_back({{ndim, dtype, sizes.data(), sizes.data() + ndim, 0},
                         InfoOf(graph_.nodes[root_].results[0]).device});
  calls_.push_back({root_, {op.get(), args, id}});
  return Reference(id);
}

Term Matcher::Emit(const Op& op, std::initializer_list<Term> args, KrDType dtype,
                   const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) {
    const Term size = Compute(KR_SYM_MAX, TermOfSize(shape[i]), kr_int(1));
    strides[i - 1] = SizeOfTerm(Compute(KR_SYM_MULTIPLY, size, TermOfSize(strides[i])));
  }
  return Declare(op, args, dtype, shape, strides);
}

bool Matcher::Finish(const Op& op, std::initializer_list<Term> args) {
  const auto result = static_cast<ValueId>(graph_.nodes[root_].results[0].as.i);
  calls_.push_back({root_, {op.get(), args, result}});
  return true;
}

bool Matcher::FinishAs(const Op& op, std::initializer_list<Term> args, const Shape& shape) {
  const Term& root = graph_.nodes[root_].results[0];
  if (shape == ShapeOf(root)) return Finish(op, args);
  std::vector<Term> sizes;
  for (const KrSize size : ShapeOf(root)) sizes.push_back(TermOfSize(size));
  return Finish("view"_op, {Emit(op, args, DTypeOf(root), shape), List(sizes)});
}

Term Matcher::Transposed(const Term& tensor) {
  if (const Term base = Untransposed(tensor); IsTensor(base)) return base;
  const ValueInfo& info = InfoOf(tensor);
  Shape shape = ShapeOf(tensor);
  Shape strides(info.strides().begin(), info.strides().end());
  for (Shape* sizes : {&shape, &strides}) std::swap(sizes->back(), (*sizes)[sizes->size() - 2]);
  const Term view =
      Declare("swapaxes"_op, {tensor, kr_int(-1), kr_int(-2)}, info.layout.dtype, shape, strides);
  new_values_.back().layout.offset = info.layout.offset;
  return view;
}

Term Matcher::Compute(KrSymOp op, const Term& a, const Term& b) {
  if (a.tag != kExpression && b.tag != kExpression) return symbolic::Compute(op, a, b);
  if (op == KR_SYM_MULTIPLY && Same(b, kr_int(1))) return a;
  std::vector<Expression>& expressions = rewriter_.graph().expressions;
  const auto is_it = [&](const Expression& e) {
    return e.op == op && Same(e.a, a) && Same(e.b, b);
  };
  const auto id = std::ranges::find_if(expressions, is_it) - expressions.begin();
  if (id == std::ssize(expressions)) expressions.push_back({op, a, b});
  return ExpressionTerm(static_cast<ExpressionId>(id));
}

Term Matcher::List(std::span<const Term> items) {
  return rewriter_.graph().CopyTerm(ListValue(items), std::identity());
}

Object RecognizeLayers(const Graph& graph) {
  const struct {
    Matcher::Rule rule;
    std::initializer_list<const char*> needs_one_of;
  } families[] = {
      {MatchSoftmax, {"exp"}},
      {MatchAttention, {"softmax"}},
      {MatchSharedHeads, {"scaled_dot_product_attention"}},
      {MatchLayerNorm, {"sqrt", "pow"}},
      {MatchRmsNorm, {"sqrt", "pow"}},
      {MatchGelu, {"erf", "tanh", "sigmoid", "exp"}},
      {MatchLinear, {"matmul"}},
      {MatchQuantizedLinear, {"dequantize"}},
  };
  Object latest;
  for (const auto& [rule, needs_one_of] : families) {
    const Graph& current = latest ? Unwrap<Graph>(latest.get()) : graph;
    if (!Calls(current, needs_one_of)) continue;
    if (const Object rewritten = Matcher::Apply(current, rule)) {
      latest = RemoveDeadNodes(Unwrap<Graph>(rewritten.get()));
    }
  }
  return latest;
}

}  // namespace keyrail::graph
