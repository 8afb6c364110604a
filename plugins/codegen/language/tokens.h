// The kernel language's text as tokens, and a cursor over them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace keyrail::codegen {

struct Token {
  // Namespaces are dropped, but these two change what a function's name means.
  enum class Prefix : uint8_t { kNone, kStd, kRoot };

  std::string_view space;  // What to print before it.
  std::string_view text;
  Prefix prefix = Prefix::kNone;
};

using Tokens = std::span<const Token>;

// Without comments and preprocessor lines. The tokens borrow the text.
std::vector<Token> Tokenize(std::string_view text);

// Whether a line of the text, which is C, is a `#define` of that very name.
bool DefinesMacro(std::string_view text, std::string_view name);

// Whatever is not as a method expects is an error that quotes the place.
class Cursor {
 public:
  explicit Cursor(Tokens tokens) : rest_(tokens) {}

  bool done() const { return rest_.empty(); }
  const Token& front() const;
  // Empty past the end.
  std::string_view Peek(size_t ahead = 0) const {
    return ahead < rest_.size() ? rest_[ahead].text : std::string_view();
  }

  std::string_view Next();
  bool Accept(std::string_view text);
  void Expect(std::string_view text);
  // At `(`, `[`, `{` or `<`: passes the matching bracket, and gives what was between them.
  Tokens Enclosed();
  // Stops at the first `end` that is not inside `()`, `[]` or `{}`, or else at the end.
  Tokens Before(std::string_view end);
  // Gives the next `count` tokens.
  Tokens Take(size_t count);

  [[noreturn]] void Reject(std::string_view why) const;

 private:
  Tokens rest_;
};

}  // namespace keyrail::codegen
