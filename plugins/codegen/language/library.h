// The definitions in a text of the kernel language, by name.
#pragma once

#include <map>
#include <string>

#include "plugins/codegen/language/tokens.h"

namespace keyrail::codegen {

struct Definition {
  enum class Kind : uint8_t { kFunction, kStruct, kAlias, kConstant, kTable, kEnumerator };

  Kind kind = Kind::kFunction;
  std::string_view name;
  std::vector<std::string_view> parameters;  // Of a template.
  Tokens requirement;
  Tokens type;       // Of a constant, a table's elements or a result; a struct's alignment.
  Tokens signature;  // A function's parameters, or a table's brackets.
  Tokens body;       // Without its braces or its semicolon.
  int64_t number = 0;
};

class Library {
 public:
  explicit Library(std::string text);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // In the text's order. Only functions with requirements share a name.
  std::span<const Definition> Find(std::string_view name) const;

 private:
  void ReadDefinition(Cursor& cursor);
  void ReadEnumeration(Cursor& cursor);

  std::string text_;
  std::vector<Token> tokens_;
  std::map<std::string_view, std::vector<Definition>> definitions_;
};

// The files of kernels/, the shared math, and the pointwise table.
const Library& BuiltInLibrary();

// The build embeds those files.
std::string_view EmbeddedText();
// `Add::Of` and the other rows, their enumerators, and `Apply`, which chooses among them.
std::string FormulasText();

}  // namespace keyrail::codegen
