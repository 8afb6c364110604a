// The arithmetic of each reduction and layer, which eager kernels and fused parts share.
#pragma once

#include <string_view>

#include "libs/pointwise/operators.h"
#include "plugins/codegen/reduce/row_program.h"

namespace keyrail::codegen {

enum class RowFamily : uint8_t {
  kTotal,
  kSearch,
  kSpread,
  kSoftmax,
  kLogSoftmax,
  kLayerNorm,
  kRmsNorm,
};

struct RowOperator {
  const char* name;
  int num_args;
  RowFamily family;
  pointwise::Map operation = pointwise::Map::kAdd;
  bool finishes = false;  // With a division for a total, and with a root for a spread.
  bool is_of_truths = false;
};

// Each takes its operand first.
std::span<const RowOperator> RowOperators();

// What one call comes down to.
struct RowMethod {
  // Its result has an element for each row, and not for each column too.
  bool reduces() const { return family <= RowFamily::kSpread; }
  // Whether every order gives the same result.
  bool is_exact() const { return family == RowFamily::kSearch || !IsInexact(type.dtype); }
  // The dtype of the two numbers, or none if it has no use for them.
  KrDType number_dtype() const;

  RowFamily family;
  pointwise::Map operation;
  bool finishes;
  bool is_of_truths;
  Type type;        // In which it computes.
  bool needs_cast;  // Whether the operand has to be cast to the result's dtype first.
  double count;     // Of the columns.
  double number;    // A spread's degrees of freedom, or a norm's `eps`.
};

RowMethod RowMethodOf(const RowOperator& op, const KrValue* args, KrDType operand, KrDType result,
                      int64_t columns);

// The folded axes in the order in which their elements are counted as columns.
absl::InlinedVector<int, kMaxRank> ColumnAxesOf(const RowMethod& method, const KrLayout& operand,
                                                uint64_t dims);

// Terms of the method's type, where it needs them, and the text of two of its fields.
struct RowArguments {
  int x;
  int weight;
  int bias;
  int count;
  int number;
  std::string operation;
  std::string finishes;
};

// Gives the result's term, which is not yet rounded to its dtype.
int AddRowMethod(RowProgram& program, RowFamily family, const RowArguments& arguments);

}  // namespace keyrail::codegen
