#include "plugins/codegen/expressions/expressions.h"

#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

int Expressions::Add(Type type, std::string pattern, absl::InlinedVector<int, 4> operands) {
  Term term = {type.dtype, std::move(pattern), std::move(operands)};
  const auto index = static_cast<int>(std::ranges::find(terms_, term) - terms_.begin());
  if (index == size()) terms_.push_back(std::move(term));
  return index;
}

int Expressions::Number(const KrValue& number, KrDType dtype) {
  int64_t words[2] = {};
  StoreElement(number, dtype, words);
  numbers_.push_back(words[0]);
  return NumberAt(std::ssize(numbers_) - 1, dtype);
}

int Expressions::NumberAt(int64_t index, KrDType dtype) {
  return Given(ComputeType(dtype),
               Concat("Decode<@>(MakeBits(numbers[", index, "], 0), ", int{dtype}, ")"));
}

int Expressions::As(Type type, int term) {
  if (terms_[term].type == type.dtype) return term;
  return Add(type, Concat("Convert<@, ", TypeName(terms_[term].type), ">($0)"), {term});
}

int Expressions::Rounded(int term, KrDType dtype) {
  const Type type = ComputeType(dtype);
  if (type.dtype == dtype) return As(type, term);
  return Add(type,
             Concat("Decode<@>(Encode<", TypeName(terms_[term].type), ">($0, ", int{dtype}, "), ",
                    int{dtype}, ")"),
             {term});
}

std::string Expressions::NameOf(int term) { return Concat("term", term); }

std::string Expressions::TextOf(int term, absl::FunctionRef<std::string(int)> name_of) const {
  const auto& [type, pattern, operands] = terms_[term];
  std::string text;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] == '@') {
      text += TypeName(type);
    } else if (pattern[i] == '$') {
      text += name_of(operands[pattern[++i] - '0']);
    } else {
      text += pattern[i];
    }
  }
  return text;
}

std::string Expressions::Statements() const {
  std::string text;
  for (int term = 0; term < size(); ++term) {
    text += Concat("  const ", TypeName(terms_[term].type), " ", NameOf(term), " = ",
                   TextOf(term, NameOf), ";\n");
  }
  return text;
}

}  // namespace keyrail::codegen
