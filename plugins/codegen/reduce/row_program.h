// The arithmetic on one row of the kernel `Rows`: terms, folds of them over the columns, and terms
// of those folds. It sorts them into passes, and prints them.
#pragma once

#include <map>

#include "plugins/codegen/expressions/expressions.h"
#include "plugins/codegen/kernels/rows_interface.h"
#include "plugins/codegen/reduce/row_order.h"

namespace keyrail::codegen {

struct RowText {
  std::string definitions;
  int folds = 0;
  int folding_passes = 0;
  bool has_final_pass = false;  // One that only stores.
};

class RowProgram {
 public:
  struct Folded {
    int value;
    int extra;
  };

  explicit RowProgram(const RowForm& form) : form_(form) {}

  const RowForm& form() const { return form_; }
  // Patterns may mention `settings`, `numbers` and `walk.dtypes`.
  Expressions& terms() { return terms_; }
  const Expressions& terms() const { return terms_; }

  // An operand has an element for each column of each row, unless it `is_per_row`.
  int Load(int operand, Type type, bool is_per_row = false);
  void Store(int operand, int term, bool is_per_row = false);
  // `operation` is the text of one of those in kernels/teams.h.
  Folded Fold(RowFoldKind kind, const std::string& operation, int term);

  // Every element is read before any that lies at the same place is stored.
  RowText Print(int operands) const;

 private:
  class Printer;

  struct Transfer {
    int operand;
    int term;
    bool is_per_row;
  };
  struct FoldStep {
    RowFoldKind kind;
    std::string operation;
    int term;
    Folded results;
  };

  // A term that fills a batch, even if this one is the same for each column.
  int ForEachColumn(int term);

  RowForm form_;
  Expressions terms_;
  std::map<int, Transfer> loads_;  // By term.
  std::vector<Transfer> stores_;
  std::vector<FoldStep> folds_;
  std::vector<int> column_terms_;  // Those that ForEachColumn made.
};

}  // namespace keyrail::codegen
