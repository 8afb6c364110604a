#include "libs/loops/loops.h"

#include <stdexcept>

#include "hwy/targets.h"
#include "libs/loops/per_target.h"
#include "libs/loops/scalar_map.h"
#include "libs/pointwise/formulas.h"
#include "libs/pointwise/operators.h"

namespace keyrail::loops {
namespace {

int RowNamed(std::string_view op) {
  static constexpr std::string_view kNames[] = {
#define KEYRAIL_ROW(Name, name, ...) name,
#include "libs/pointwise/table.h"
  };
  const auto* found = std::ranges::find(kNames, op);
  if (found == std::end(kNames)) throw std::invalid_argument("no row is named " + std::string(op));
  return static_cast<int>(found - kNames);
}

template <typename T, size_t>
using Repeated = T;

template <typename Formula, typename Out, typename... T>
[[gnu::flatten]] Out ApplyFormula(T... operands) {
  return static_cast<Out>(Formula::Of(operands...));
}

template <Map kOp, typename Formula, typename T>
constexpr MapLoop LoopOfFormula() {
  if constexpr (pointwise::kHasClause<Formula, T>) {
    constexpr pointwise::Row kRow = pointwise::RowOf(kOp);
    // An integer's formula may compute in a wider type, and a complex magnitude is real.
    using Number = std::conditional_t<std::is_integral_v<T>, T, decltype(Formula::Of(T()))>;
    using Out = std::conditional_t<kRow.typing == pointwise::kPredicate, bool, Number>;
    return []<size_t... k>(std::index_sequence<k...>) {
      return kScalarMap<ApplyFormula<Formula, Out, Repeated<T, k>...>>;
    }(std::make_index_sequence<kRow.arity>());
  }
  return nullptr;
}

template <typename... T>
void AddFormulaLoops(Loops& loops, Types<T...>) {
#define KEYRAIL_ROW(Name, ...)                                \
  ((loops.maps[static_cast<int>(Map::k##Name)][kDTypeOf<T>] = \
        LoopOfFormula<Map::k##Name, pointwise::Name, T>()),   \
   ...);
#include "libs/pointwise/table.h"
}

}  // namespace

std::vector<Loops> SupportedLoops(void (*amend)(int64_t target, Loops& loops)) {
  std::vector<Loops> all;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    Loops& loops = all.emplace_back();
    loops.target = hwy::TargetName(target);
    loops.row_named = RowNamed;
    // Every formula gets a plain loop, and then faster ones replace those that they can.
    AddFormulaLoops(loops, Signed());
    AddFormulaLoops(loops, Unsigned());
    AddFormulaLoops(loops, Types<float, double, std::complex<float>, std::complex<double>>());
    AddScalarLoops(loops);
    for (const auto add : {AddArithmeticLoops, AddComparisonLoops, AddElementaryLoops,
                           AddTranscendentalLoops, AddPiecewiseLoops, AddCopyLoops, AddFoldLoops,
                           AddProductLoops, AddLayerLoops, AddComplexLoops, AddPhiloxLoop}) {
      add(target, loops);
    }
    if (amend != nullptr) amend(target, loops);
  }
  return all;
}

}  // namespace keyrail::loops
