// The rows of table.h as data, from which plugins make their definitions and their kernels.
#pragma once

#include <cstdint>

namespace keyrail::pointwise {

enum class Map : uint8_t {
#define KEYRAIL_ROW(Name, ...) k##Name,
#include "libs/pointwise/table.h"
};

// How the dtypes of the arithmetic and of the result follow from the operands' common dtype.
enum Typing : uint8_t {
  kSame,
  kInexact,    // Integers become the smallest float that holds them.
  kQuotient,   // Integers become float64.
  kNumeric,    // Bools become int8.
  kMagnitude,  // The result is real.
  kPredicate,  // The result is bool.
  kLogical,    // Everything becomes bool.
};

// The work for one element, which decides when threads are worth their while.
inline constexpr int kCheap = 1;
inline constexpr int kCostly = 6;

struct Row {
  Map map;
  const char* name;
  int arity;
  Typing typing;
  int cost;
  const char* python;
  const char* doc;

  constexpr bool IsOperator() const { return doc != nullptr; }
  // How many arguments a kernel knows. It leaves `decimals` to the decomposition of `round`.
  constexpr int NumArgs() const { return map == Map::kGelu ? 2 : arity; }
};

inline constexpr Row kRows[] = {
#define KEYRAIL_ROW(Name, name, arity, kinds, typing, cost, python, doc, ...) \
  {Map::k##Name, name, arity, typing, cost, python, doc},
#include "libs/pointwise/table.h"
};

constexpr const Row& RowOf(Map map) { return kRows[static_cast<int>(map)]; }

}  // namespace keyrail::pointwise
