#include "plugins/codegen/language/tokens.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "keyrail/sdk/error.h"

namespace keyrail::codegen {
namespace {

bool IsWordLetter(char letter) { return absl::ascii_isalnum(letter) || letter == '_'; }

size_t TokenLength(std::string_view text) {
  // `>>` stays two tokens, since it may end two lists of arguments.
  for (const std::string_view pair : {"::", "&&", "||", "==", "!=", "<=", ">=", "<<", "->"}) {
    if (text.starts_with(pair)) return 2;
  }
  if (!IsWordLetter(text[0])) return 1;
  const bool is_number = absl::ascii_isdigit(text[0]);
  const char exponent = text.starts_with("0x") ? 'p' : 'e';
  const auto continues = [&](size_t i) {
    const bool is_sign = (text[i] == '-' || text[i] == '+') && text[i - 1] == exponent;
    return IsWordLetter(text[i]) || (is_number && (text[i] == '.' || is_sign));
  };
  size_t length = 1;
  while (length < text.size() && continues(length)) ++length;
  // A row of the pointwise table is called as `Add::Of`.
  return text.substr(length).starts_with("::Of(") ? length + 4 : length;
}

// Passes white space and comments, and gives what should stand for them.
std::string_view SkipGap(std::string_view& text) {
  std::string_view space;
  while (true) {
    const size_t blank = std::min(text.find_first_not_of(" \n"), text.size());
    if (blank > 0) space = text.substr(0, blank);
    text.remove_prefix(blank);
    const bool is_block = text.starts_with("/*");
    if (!is_block && !text.starts_with("//") && !text.starts_with('#')) break;
    text.remove_prefix(std::min(is_block ? text.find("*/") + 2 : text.find('\n'), text.size()));
  }
  const size_t last_line = space.rfind('\n');
  return last_line != std::string_view::npos ? space.substr(last_line) : space;
}

}  // namespace

bool DefinesMacro(std::string_view text, std::string_view name) {
  for (std::string_view line : absl::StrSplit(text, '\n')) {
    const auto accept = [&](std::string_view word) {
      line = absl::StripLeadingAsciiWhitespace(line);
      return absl::ConsumePrefix(&line, word);
    };
    if (accept("#") && accept("define") && accept(name) &&
        (line.empty() || !IsWordLetter(line[0]))) {
      return true;
    }
  }
  return false;
}

std::vector<Token> Tokenize(std::string_view text) {
  std::vector<Token> tokens;
  for (std::string_view space = SkipGap(text); !text.empty(); space = SkipGap(text)) {
    Token token = {space, text.substr(0, TokenLength(text))};
    text.remove_prefix(token.text.size());
    if (!tokens.empty() && tokens.back().text == "::") {
      const Token colons = tokens.back();
      tokens.pop_back();
      token = {colons.space, token.text, Token::Prefix::kRoot};
      if (colons.space.empty() && !tokens.empty() && IsWordLetter(tokens.back().text[0])) {
        token.space = tokens.back().space;
        token.prefix = tokens.back().text == "std" ? Token::Prefix::kStd : Token::Prefix::kNone;
        tokens.pop_back();
      }
    }
    tokens.push_back(token);
  }
  return tokens;
}

const Token& Cursor::front() const {
  if (done()) Reject("the text ends too soon");
  return rest_.front();
}

Tokens Cursor::Take(size_t count) {
  if (count > rest_.size()) Reject("the text ends too soon");
  const Tokens taken = rest_.first(count);
  rest_ = rest_.subspan(count);
  return taken;
}

std::string_view Cursor::Next() { return Take(1)[0].text; }

bool Cursor::Accept(std::string_view text) {
  if (Peek() != text) return false;
  Next();
  return true;
}

void Cursor::Expect(std::string_view text) {
  if (!Accept(text)) Reject(Concat("expected `", text, "`"));
}

Tokens Cursor::Enclosed() {
  constexpr std::string_view kOpening = "([{<";
  constexpr std::string_view kClosing = ")]}>";
  const std::string_view opening = Peek();
  const size_t kind = opening.size() == 1 ? kOpening.find(opening) : std::string_view::npos;
  if (kind == std::string_view::npos) Reject("expected a bracket");
  int depth = 0;
  for (size_t i = 0; i < rest_.size(); ++i) {
    depth += (Peek(i) == opening ? 1 : 0) - (Peek(i) == kClosing.substr(kind, 1) ? 1 : 0);
    if (depth == 0) return Take(i + 1).subspan(1, i - 1);
  }
  Reject("a bracket is never closed");
}

Tokens Cursor::Before(std::string_view end) {
  const Tokens start = rest_;
  while (!done() && Peek() != end) {
    if (Peek() == "(" || Peek() == "[" || Peek() == "{") {
      Enclosed();
    } else {
      Next();
    }
  }
  return start.first(start.size() - rest_.size());
}

void Cursor::Reject(std::string_view why) const {
  constexpr size_t kQuoted = 12;
  std::string place;
  for (size_t i = 0; i < kQuoted && i < rest_.size(); ++i) place += Concat(" ", Peek(i));
  Fail(KR_ERROR_RUNTIME, "a kernel's text is wrong: ", why, ", at:", place);
}

}  // namespace keyrail::codegen
