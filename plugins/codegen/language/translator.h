// Rewrites the kernel language, which is C with a few features of C++, as the C that every dialect
// accepts. docs/reference/kernel-language.md describes it.
//
//   Translator translator("", preamble);
//   const std::string call = translator.Translate("Logistic<float>(x)");  // "Logistic_float(x)"
//   translator.definitions();  // That function, after all that it needs.
#pragma once

#include "plugins/codegen/language/scope.h"

namespace keyrail::codegen {

class Translator {
 public:
  struct Parameter {
    std::string type;
    std::string name;
  };
  struct Function {
    std::string name;
    std::vector<Parameter> parameters;
  };

  // `own_definitions` add to the built-in ones, and hide those of the same names.
  Translator(std::string own_definitions, std::string_view preamble)
      : own_(std::move(own_definitions)), context_{own_, preamble} {}

  std::string Translate(std::string_view code);
  // Takes a name with its template arguments, such as "Scan<double, 4>".
  Function Instantiate(std::string_view function);

  const std::string& definitions() const { return definitions_; }
  bool uses_float64() const { return uses_float64_; }

 private:
  std::string Rewrite(Tokens tokens, Scope& scope);
  std::string RewriteNext(Cursor& cursor, Scope& scope);
  std::string RewriteBranch(Cursor& cursor, Scope& scope);
  std::string RewriteConversion(const Known& type, Tokens operands, Scope& scope);
  std::optional<std::string> RewriteDefinedName(Cursor& cursor, const Scope& scope);

  // Each writes the definition if it has not been written, and gives its name in C.
  std::string Define(const Definition& definition, std::span<const Known> arguments);
  std::string DefineType(const Known& type);

  Library own_;
  Context context_;
  std::string definitions_;
  std::map<std::string, std::string> signatures_;  // Of all that has been defined, by name in C.
  bool uses_float64_ = false;
};

}  // namespace keyrail::codegen
