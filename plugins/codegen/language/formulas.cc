// Turns the rows of the pointwise table into functions of the kernel language.
#include "absl/strings/str_join.h"
#include "keyrail/sdk/error.h"
#include "libs/pointwise/operators.h"
#include "plugins/codegen/language/library.h"

namespace keyrail::codegen {
namespace {

struct Clause {
  const char* condition;
  const char* expression;
};

struct Formula {
  const char* name;
  std::vector<Clause> clauses;
};

#define INTEGER(...) {"is_integral_v<T>", #__VA_ARGS__},
#define FLOAT(...) {"is_floating_point_v<T>", #__VA_ARGS__},
#define COMPLEX(...) {"is_complex_v<T>", #__VA_ARGS__},
#define REAL(...) {"!is_complex_v<T>", #__VA_ARGS__},
#define INEXACT(...) {"!is_integral_v<T>", #__VA_ARGS__},
#define ANY(...) {"true", #__VA_ARGS__},
#define KEYRAIL_ROW(Name, name, arity, kinds, typing, cost, python, doc, ...) \
  {#Name, {__VA_ARGS__}},

std::vector<Formula> Formulas() {
  return {
#include "libs/pointwise/table.h"
  };
}

#undef INTEGER
#undef FLOAT
#undef COMPLEX
#undef REAL
#undef INEXACT
#undef ANY

const char* ResultType(pointwise::Typing typing) {
  if (typing == pointwise::kPredicate) return "bool";
  return typing == pointwise::kMagnitude ? "PartOf<T>" : "T";
}

}  // namespace

std::string FormulasText() {
  constexpr const char* kParameters[] = {"T x", "T x, T y", "T x, T y, T z"};
  constexpr const char* kOperands[] = {"x", "x, y", "x, y, z"};
  std::string enumerators;
  std::string functions;
  std::string cases;
  const pointwise::Row* row = pointwise::kRows;
  for (const auto& [name, clauses] : Formulas()) {
    const char* result = ResultType(row->typing);
    std::vector<const char*> conditions;
    enumerators += Concat("k", name, ", ");
    functions += Concat("template <typename T>\n", result, " ", name, "::Of(",
                        kParameters[row->arity - 1], ") {");
    for (const auto& [condition, expression] : clauses) {
      functions += Concat("\n  if constexpr (", condition, ") return ", expression, ";");
      conditions.push_back(condition);
    }
    functions += "\n}\n";
    cases += Concat("  if constexpr ((kFormula == k", name,
                    row->cost == pointwise::kCheap ? " || kFormula == kAnyCheapFormula" : "",
                    ") && (", absl::StrJoin(conditions, " || "), "))\n  if (formula == k", name,
                    ") return Convert<T, ", result, ">(", name, "::Of(", kOperands[row->arity - 1],
                    "));\n");
    ++row;
  }
  return Concat("enum {", enumerators, "};\n", functions,
                "template <typename T, int kFormula>\nT Apply(int formula, T x, T y, T z) {\n",
                cases, "  return x;\n}\n");
}

}  // namespace keyrail::codegen
