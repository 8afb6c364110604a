#include "plugins/codegen/reduce/row_program.h"

namespace keyrail::codegen {

int RowProgram::Load(int operand, Type type, bool is_per_row) {
  const int term = terms_.Given(type, Concat("operand ", operand));
  loads_[term] = {operand, term, is_per_row};
  return term;
}

int RowProgram::ForEachColumn(int term) {
  if (const auto load = loads_.find(term); load != loads_.end() && !load->second.is_per_row) {
    return term;
  }
  return column_terms_.emplace_back(terms_.Add(terms_.TypeOf(term), "$0", {term}));
}

void RowProgram::Store(int operand, int term, bool is_per_row) {
  stores_.push_back({operand, is_per_row ? term : ForEachColumn(term), is_per_row});
}

RowProgram::Folded RowProgram::Fold(RowFoldKind kind, const std::string& operation, int term) {
  term = ForEachColumn(term);
  const Type type = terms_.TypeOf(term);
  const std::string name = Concat("fold ", int{kind}, " ", operation);
  const int known = terms_.size();
  const Folded results = {terms_.Add(type, name, {term}),
                          terms_.Add(kind == kSearchFold ? Type{KR_DTYPE_INT64} : type,
                                     Concat("extra ", name), {term})};
  if (results.value >= known) folds_.push_back({kind, operation, term, results});
  return results;
}

// A term is a constant, an array over the team's rows, or a value for each column. One of the last
// kind is an array over the batch if anything outside its loop needs it.
class RowProgram::Printer {
 public:
  explicit Printer(const RowProgram& program)
      : program_(program), terms_(program.terms_), facts_(terms_.size()) {
    Classify();
  }

  RowText Print(int operands) {
    RowText text = {.folds = static_cast<int>(program_.folds_.size())};
    for (const FoldStep& fold : program_.folds_) {
      text.folding_passes = std::max(text.folding_passes, facts_[fold.term].ready + 1);
    }
    int passes = text.folding_passes;
    for (const Transfer& store : program_.stores_) {
      if (store.is_per_row) continue;
      passes = std::max(passes, facts_[store.term].ready + 1);
    }
    text.has_final_pass = passes > text.folding_passes;
    // With one pass, rows of every length can share a kernel.
    is_held_ = program_.form_.is_held && passes > 1;

    std::vector<std::vector<int>> work(passes);
    for (int pass = 0; pass < passes; ++pass) work[pass] = PlanPass(pass, pass == passes - 1);
    PrintDeclarations();
    if (is_held_) Line("const RowBatch batch = FirstBatch(walk, 0);");
    for (int pass = 0; pass <= passes; ++pass) {
      PrintRowTerms(pass);
      if (pass < passes)
        PrintPass(pass, work[pass], pass == passes - 1, pass == text.folding_passes);
    }
    for (const Transfer& store : program_.stores_) {
      if (!store.is_per_row) continue;
      PrintTransfer("StoreForRows", store, Concat(", ", text.folding_passes));
    }

    const RowForm& form = program_.form_;
    const std::pair<const char*, int> constants[] = {{"kRowOperands", operands},
                                                     {"kRowRun", form.run},
                                                     {"kRowSteps", form.steps},
                                                     {"kRowsAcross", form.is_across},
                                                     {"kRowsAreHeld", is_held_}};
    for (const auto& [name, value] : constants) {
      text.definitions += Concat("constexpr int ", name, " = ", value, ";\n");
    }
    text.definitions +=
        Concat("void RowProgram(RowWalk walk, const int64_t* settings, const int64_t* numbers) {\n",
               body_, "}\n");
    return text;
  }

 private:
  enum class Level : uint8_t { kConstant, kRow, kColumn };
  struct Facts {
    Level level = Level::kConstant;
    int ready = 0;  // How many passes have to come before it.
    bool is_folded = false;
    bool is_array = false;
    bool is_planned = false;
  };

  template <typename... Pieces>
  void Line(const Pieces&... pieces) {
    body_ += Concat("  ", pieces..., "\n");
  }

  void Classify() {
    for (const FoldStep& fold : program_.folds_) {
      facts_[fold.results.value].is_folded = facts_[fold.results.extra].is_folded = true;
    }
    for (const int term : program_.column_terms_) facts_[term].level = Level::kColumn;
    for (const auto& [term, load] : program_.loads_) {
      facts_[term].level = load.is_per_row ? Level::kRow : Level::kColumn;
      facts_[term].is_array = true;
    }
    for (int term = 0; term < terms_.size(); ++term) {
      Facts& own = facts_[term];
      for (const int operand : terms_[term].operands) {
        own.level = std::max(own.level, facts_[operand].level);
        own.ready = std::max(own.ready, facts_[operand].ready + (own.is_folded ? 1 : 0));
      }
      if (own.is_folded) own.level = Level::kRow;
      own.is_array |= own.level == Level::kRow;
    }
  }

  // The column terms that a pass computes. The last pass makes all the stores.
  std::vector<int> PlanPass(int pass, bool is_last) {
    std::vector<bool> is_needed(terms_.size());
    const auto need_array = [&](int term) { is_needed[term] = facts_[term].is_array = true; };
    for (const FoldStep& fold : program_.folds_) {
      if (facts_[fold.term].ready == pass) need_array(fold.term);
    }
    for (const Transfer& store : program_.stores_) {
      if (is_last && !store.is_per_row) need_array(store.term);
    }
    std::vector<int> work;
    for (int term = terms_.size() - 1; term >= 0; --term) {
      Facts& own = facts_[term];
      if (!is_needed[term] || own.level != Level::kColumn) continue;
      if (is_held_ && own.is_planned) {
        own.is_array = true;
        continue;
      }
      own.is_planned = true;
      work.insert(work.begin(), term);
      for (const int operand : terms_[term].operands) is_needed[operand] = true;
    }
    return work;
  }

  std::string TypeOf(int term) const { return TypeName(terms_[term].type); }

  // In a loop where `i` counts a batch's elements, and `row` the team's rows.
  std::string ElementOf(int term) const {
    std::string name = Expressions::NameOf(term);
    if (!facts_[term].is_array) return name;
    return Concat(name, facts_[term].level == Level::kRow ? "[row]" : "[i]");
  }

  std::string StatementOf(int term) const {
    return Concat(facts_[term].is_array ? "" : Concat("const ", TypeOf(term), " "), ElementOf(term),
                  " = ", terms_.TextOf(term, [&](int other) { return ElementOf(other); }), ";");
  }

  void PrintTransfer(const char* function, const Transfer& transfer, std::string_view more = "") {
    Line(function, "<", TypeOf(transfer.term), ">(", Expressions::NameOf(transfer.term), ", walk, ",
         transfer.is_per_row ? "" : "batch, ", transfer.operand, more, ");");
  }

  void PrintDeclarations() {
    for (int term = 0; term < terms_.size(); ++term) {
      const Facts& own = facts_[term];
      if (own.level == Level::kConstant) Line(StatementOf(term));
      if (!own.is_array) continue;
      Line(TypeOf(term), " ", Expressions::NameOf(term),
           own.level == Level::kRow ? "[kRowWidth];" : "[kRowBatch];");
    }
    for (const auto& [term, load] : program_.loads_) {
      if (load.is_per_row) PrintTransfer("LoadForRows", load);
    }
  }

  void PrintRowTerms(int ready) {
    std::string statements;
    for (int term = 0; term < terms_.size(); ++term) {
      const Facts& own = facts_[term];
      if (own.level != Level::kRow || own.ready != ready) continue;
      if (own.is_folded || program_.loads_.contains(term)) continue;
      statements += Concat("    ", StatementOf(term), "\n");
    }
    if (statements.empty()) return;
    Line("KR_UNROLL_IN_GROUPS for (int row = 0; row < RowsToVisit(walk); ++row) {\n", statements,
         "  }");
  }

  // Calls `function` for each fold of the pass. `more` gives the arguments after the walk.
  template <typename More>
  void PrintFolds(int pass, const char* function, const More& more) {
    for (size_t slot = 0; slot < program_.folds_.size(); ++slot) {
      const FoldStep& fold = program_.folds_[slot];
      if (facts_[fold.term].ready != pass) continue;
      Line(function, "<", TypeOf(fold.term), ", ", int{fold.kind}, ">(walk, ", more(fold, slot),
           ", ", Expressions::NameOf(fold.results.value), ", ",
           Expressions::NameOf(fold.results.extra), ");");
    }
  }

  void PrintPass(int pass, const std::vector<int>& work, bool is_last, bool only_stores) {
    PrintFolds(pass, "StartRowFold", [](const FoldStep& fold, size_t) { return fold.operation; });
    if (!is_held_) {
      const auto store = std::ranges::find(program_.stores_, false, &Transfer::is_per_row);
      Line("for (RowBatch batch = ",
           only_stores ? Concat("FirstAlignedBatch(walk, ", pass, ", ", store->operand, ")")
                       : Concat("FirstBatch(walk, ", pass, ")"),
           "; batch.count > 0; batch = BatchAt(walk, batch.next)) {");
    }
    PrintColumnTerms(work);
    PrintFolds(pass, program_.form_.is_across ? "FoldBatchAcross" : "FoldBatchAlong",
               [](const FoldStep& fold, size_t) {
                 return Concat("batch, ", fold.operation, ", ", Expressions::NameOf(fold.term));
               });
    for (const Transfer& store : program_.stores_) {
      if (is_last && !store.is_per_row) PrintTransfer("StoreBatch", store);
    }
    if (!is_held_) Line("}");
    PrintFolds(pass, "FinishRowFold", [&](const FoldStep& fold, size_t slot) {
      return Concat(pass, ", ", slot, ", ", fold.operation);
    });
  }

  void PrintColumnTerms(const std::vector<int>& work) {
    std::string statements;
    for (const int term : work) {
      if (const auto load = program_.loads_.find(term); load != program_.loads_.end()) {
        PrintTransfer("LoadBatch", load->second);
      } else {
        statements += Concat("      ", StatementOf(term), "\n");
      }
    }
    if (statements.empty()) return;
    Line("KR_UNROLL_IN_GROUPS for (int step = 0; step < RunsToVisit(batch); ++step) {");
    Line("  const int count = ElementsToVisit(walk, batch, step);");
    Line("  KR_UNROLL_IN_GROUPS for (int64_t j = 0; j < count; ++j) {");
    Line("    const int64_t i = step * kRowRun + j;");
    Line("    const int64_t row = kRowsAcross * j;\n", statements, "    }\n  }");
  }

  const RowProgram& program_;
  const Expressions& terms_;
  std::vector<Facts> facts_;
  bool is_held_ = false;
  std::string body_;
};

RowText RowProgram::Print(int operands) const { return Printer(*this).Print(operands); }

}  // namespace keyrail::codegen
