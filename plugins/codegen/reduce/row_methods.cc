#include "plugins/codegen/reduce/row_methods.h"

namespace keyrail::codegen {
namespace {

int SumOfColumns(RowProgram& program, int term) {
  return program.Fold(kTotalFold, "kAdd", term).value;
}

int AddTotal(RowProgram& program, const RowArguments& given) {
  Expressions& terms = program.terms();
  const Type type = terms.TypeOf(given.x);
  const int total = program.Fold(kTotalFold, given.operation, given.x).value;
  if (!IsInexact(type.dtype)) return total;
  const char* mean =
      KindOf(type.dtype) == Kind::kComplex ? "ComplexOverReal<@>($0, $1)" : "$0 / $1";
  return terms.Add(type, Concat(given.finishes, " != 0 ? ", mean, " : $0"), {total, given.count});
}

struct Deviations {
  int each;     // From the mean.
  int squares;  // Their sum.
};

// The second pass also finds the mean's rounding error, which a small spread would magnify.
Deviations AddDeviations(RowProgram& program, const RowArguments& given) {
  Expressions& terms = program.terms();
  const Type type = terms.TypeOf(given.x);
  const int mean = terms.Add(type, "$0 / $1", {SumOfColumns(program, given.x), given.count});
  const int rough = terms.Add(type, "$0 - $1", {given.x, mean});
  const int sum = SumOfColumns(program, rough);
  const int squares = SumOfColumns(program, terms.Add(type, "$0 * $0", {rough}));
  const int error = terms.Add(type, "$0 / $1", {sum, given.count});
  return {terms.Add(type, "$0 - $1", {rough, error}),
          terms.Add(type, "SquaredDeviations<@>($0, $1, $2)", {sum, squares, given.count})};
}

int AddSpread(RowProgram& program, const RowArguments& given) {
  Expressions& terms = program.terms();
  const Type type = terms.TypeOf(given.x);
  const int variance =
      terms.Add(type, "$0 / $1", {AddDeviations(program, given).squares, given.number});
  return terms.Add(type, Concat(given.finishes, " != 0 ? ::sqrt($0) : $0"), {variance});
}

int AddSoftmax(RowProgram& program, int x, bool is_logarithm) {
  Expressions& terms = program.terms();
  const Type type = terms.TypeOf(x);
  // A row that has to be read again for each pass gets its largest term and its sum in one.
  const bool is_online = !program.form().is_held && !program.form().is_across;
  const RowProgram::Folded found =
      program.Fold(is_online ? kPowersFold : kTotalFold, "kMaximum", x);
  const int shifted = terms.Add(type, "$0 - $1", {x, found.value});
  const int power = terms.Add(type, "ExpOfNonPositive<@>($0)", {shifted});
  const int total = is_online ? found.extra : SumOfColumns(program, power);
  if (is_logarithm)
    return terms.Add(type, "$0 - $1", {shifted, terms.Add(type, "::log($0)", {total})});
  return terms.Add(type, "$0 * $1", {power, terms.Add(type, "1 / $0", {total})});
}

int AddNorm(RowProgram& program, const RowArguments& given, bool centres) {
  Expressions& terms = program.terms();
  const Type type = terms.TypeOf(given.x);
  const auto [each, squares] =
      centres ? AddDeviations(program, given)
              : Deviations{given.x, SumOfColumns(program, terms.Add(type, "$0 * $0", {given.x}))};
  const int scale =
      terms.Add(type, "1 / ::sqrt($0 / $1 + $2)", {squares, given.count, given.number});
  const int scaled = terms.Add(type, "$0 * $1 * $2", {each, scale, given.weight});
  return centres ? terms.Add(type, "$0 + $1", {scaled, given.bias}) : scaled;
}

}  // namespace

std::span<const RowOperator> RowOperators() {
  using enum RowFamily;
  using enum pointwise::Map;
  static constexpr RowOperator kOperators[] = {
      {"sum", 4, kTotal},
      {"mean", 4, kTotal, kAdd, /*finishes=*/true},
      {"prod", 4, kTotal, kMultiply},
      {"max", 3, kTotal, kMaximum},
      {"min", 3, kTotal, kMinimum},
      {"any", 3, kTotal, kMaximum, /*finishes=*/false, /*is_of_truths=*/true},
      {"all", 3, kTotal, kMinimum, /*finishes=*/false, /*is_of_truths=*/true},
      {"count_nonzero", 3, kTotal, kAdd, /*finishes=*/false, /*is_of_truths=*/true},
      {"argmax", 3, kSearch, kMaximum},
      {"argmin", 3, kSearch, kMinimum},
      {"var", 5, kSpread},
      {"std", 5, kSpread, kAdd, /*finishes=*/true},
      {"softmax", 2, kSoftmax},
      {"log_softmax", 2, kLogSoftmax},
      {"layer_norm", 4, kLayerNorm},
      {"rms_norm", 3, kRmsNorm},
  };
  return kOperators;
}

KrDType RowMethod::number_dtype() const {
  if (is_exact() || family == RowFamily::kSoftmax || family == RowFamily::kLogSoftmax) {
    return KR_DTYPE_NONE;
  }
  const bool is_wide = type.dtype == KR_DTYPE_FLOAT64 || type.dtype == KR_DTYPE_COMPLEX128;
  return is_wide ? KR_DTYPE_FLOAT64 : KR_DTYPE_FLOAT32;
}

RowMethod RowMethodOf(const RowOperator& op, const KrValue* args, KrDType operand, KrDType result,
                      int64_t columns) {
  using enum RowFamily;
  RowMethod method = {.family = op.family,
                      .operation = op.operation,
                      .finishes = op.finishes,
                      .is_of_truths = op.is_of_truths || result == KR_DTYPE_BOOL,
                      .type = ComputeType(op.family == kSearch ? operand : result),
                      .count = static_cast<double>(columns)};
  if (result == KR_DTYPE_BOOL && op.operation == pointwise::Map::kAdd) {
    method.operation = pointwise::Map::kMaximum;
  }
  // Reading into a wider type would not round or saturate.
  method.needs_cast = op.family == kTotal && operand != result && !method.is_of_truths &&
                      (IsHalf(result) || (IsInteger(result) && IsInexact(operand)));
  if (op.family == kSpread) method.number = method.count - args[2].as.f;
  if (op.family == kLayerNorm) method.number = args[3].as.f;
  if (op.family == kRmsNorm) {
    const double epsilon = result == KR_DTYPE_FLOAT64 ? 0x1p-52 : 0x1p-23;
    method.number = args[2].tag != KR_NONE ? args[2].as.f : epsilon;
  }
  return method;
}

absl::InlinedVector<int, kMaxRank> ColumnAxesOf(const RowMethod& method, const KrLayout& operand,
                                                uint64_t dims) {
  auto axes = AxesByStride(operand, dims);
  if (method.family == RowFamily::kSearch) std::ranges::sort(axes);
  return axes;
}

int AddRowMethod(RowProgram& program, RowFamily family, const RowArguments& arguments) {
  using enum RowFamily;
  if (family == kTotal) return AddTotal(program, arguments);
  if (family == kSearch) return program.Fold(kSearchFold, arguments.operation, arguments.x).extra;
  if (family == kSpread) return AddSpread(program, arguments);
  if (family == kLayerNorm || family == kRmsNorm) {
    return AddNorm(program, arguments, /*centres=*/family == kLayerNorm);
  }
  return AddSoftmax(program, arguments.x, /*is_logarithm=*/family == kLogSoftmax);
}

}  // namespace keyrail::codegen
