// Arithmetic on single elements, as a list of terms that can be printed in the kernel language:
//
//   Expressions terms;
//   const int x = terms.Given(type, "sums[i]");
//   const int y = terms.Add(type, "$0 * $1", {x, terms.Number(kr_float(0.5), KR_DTYPE_FLOAT32)});
//   text = Concat(terms.Statements(), "results[i] = ", Expressions::NameOf(y), ";");
//
// The text needs a `const int64_t* numbers` that holds `terms.numbers()`, so it does not depend on
// their values.
#pragma once

#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "keyrail/base.h"
#include "plugins/codegen/runtime/call.h"

namespace keyrail::codegen {

class Expressions {
 public:
  struct Term {
    bool operator==(const Term&) const = default;

    KrDType type;
    std::string pattern;
    absl::InlinedVector<int, 4> operands;
  };

  // In the pattern, `$0` to `$9` are the operands and `@` is the type. Equal terms are one.
  int Add(Type type, std::string pattern, absl::InlinedVector<int, 4> operands);
  // A value that the surrounding text has.
  int Given(Type type, std::string text) { return Add(type, std::move(text), {}); }
  // A real number as that dtype holds it, in the dtype's ComputeType.
  int Number(const KrValue& number, KrDType dtype);
  // The same, for a word of `numbers` that the caller fills.
  int NumberAt(int64_t index, KrDType dtype);
  int As(Type type, int term);
  // What would be read back from a tensor of that dtype, in the dtype's ComputeType.
  int Rounded(int term, KrDType dtype);

  int size() const { return static_cast<int>(terms_.size()); }
  const Term& operator[](int term) const { return terms_[term]; }
  Type TypeOf(int term) const { return {terms_[term].type}; }
  const std::vector<int64_t>& numbers() const { return numbers_; }

  static std::string NameOf(int term);
  // One term's value, given what to write for each other term.
  std::string TextOf(int term, absl::FunctionRef<std::string(int)> name_of) const;
  // Declares each term as a constant of its name.
  std::string Statements() const;

 private:
  std::vector<Term> terms_;
  std::vector<int64_t> numbers_;
};

}  // namespace keyrail::codegen
