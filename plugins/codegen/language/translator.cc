#include "plugins/codegen/language/translator.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "keyrail/sdk/error.h"

namespace keyrail::codegen {
namespace {

std::string_view SpellingInC(std::string_view word) {
  constexpr std::pair<std::string_view, std::string_view> kSpellings[] = {
      {"constexpr", "const"},
      {"nullptr", "0"},
      {"global", "KR_GLOBAL"},
      {"local", "KR_LOCAL"},
      {"constant", "KR_CONSTANT"}};
  const auto* found =
      std::ranges::find(kSpellings, word, [](const auto& row) { return row.first; });
  return found != std::end(kSpellings) ? found->second : word;
}

// Passes one statement: a block, an `if` with its `else`, or anything up to a semicolon.
Tokens StatementAt(Cursor& cursor) {
  const Token* first = &cursor.front();
  if (cursor.Peek() == "{") return {first, cursor.Enclosed().size() + 2};
  if (!cursor.Accept("if")) {
    const size_t count = cursor.Before(";").size();
    cursor.Expect(";");
    return {first, count + 1};
  }
  cursor.Accept("constexpr");
  cursor.Enclosed();
  Tokens last = StatementAt(cursor);
  if (cursor.Accept("else")) last = StatementAt(cursor);
  return {first, last.data() + last.size()};
}

// `using T = ...;` and `constexpr int k = ...;`, which leave nothing in C.
bool BindLocalName(Cursor& cursor, Scope& scope) {
  const bool is_integer =
      cursor.Peek() == "constexpr" && (cursor.Peek(1) == "int" || cursor.Peek(1) == "bool");
  if (cursor.Peek() != "using" && !(is_integer && cursor.Peek(3) == "=")) return false;
  const std::string_view name = cursor.Before("=").back().text;
  cursor.Next();
  const std::optional<Known> meaning =
      is_integer ? Known{Concat(scope.Evaluate(cursor.Before(";")))} : scope.TypeAt(cursor);
  if (!meaning) cursor.Reject("expected a type");
  scope.Bind(name, *meaning);
  cursor.Expect(";");
  return true;
}

}  // namespace

std::string Translator::Translate(std::string_view code) {
  Scope scope(context_);
  return Rewrite(Tokenize(code), scope);
}

Translator::Function Translator::Instantiate(std::string_view function) {
  const std::string call = Translate(Concat(function, "()"));
  Function instance = {call.substr(0, call.size() - 2)};
  const auto signature = signatures_.find(instance.name);
  if (signature == signatures_.end()) Fail(KR_ERROR_RUNTIME, "there is no kernel ", function);
  for (const std::string_view parameter : absl::StrSplit(signature->second, ',')) {
    const size_t name = parameter.find_last_of(" *") + 1;
    instance.parameters.push_back(
        {std::string(absl::StripAsciiWhitespace(parameter.substr(0, name))),
         std::string(parameter.substr(name))});
  }
  return instance;
}

std::string Translator::Rewrite(Tokens tokens, Scope& scope) {
  std::string text;
  for (Cursor cursor(tokens); !cursor.done();) {
    const std::string_view space = cursor.front().space;
    const std::string piece = RewriteNext(cursor, scope);
    if (!piece.empty()) text.append(space).append(absl::StripLeadingAsciiWhitespace(piece));
  }
  return text;
}

std::string Translator::RewriteNext(Cursor& cursor, Scope& scope) {
  const std::string_view word = cursor.Peek();
  if (word == "." || word == "->") {
    const std::string_view member = cursor.Take(2)[1].text;
    if ((member == "real" || member == "imag") && cursor.Peek() == "(") cursor.Enclosed();
    return Concat(word, member);
  }
  if (!absl::ascii_isalpha(word[0]) || scope.IsHidden(word)) return std::string(cursor.Next());
  if (word == "if" && cursor.Peek(1) == "constexpr") return RewriteBranch(cursor, scope);
  if (BindLocalName(cursor, scope)) return "";
  if (word == "constexpr") scope.Hide(cursor.Peek(2));
  if (cursor.Accept("static_cast") || cursor.Accept("reinterpret_cast")) {
    const std::string type = Rewrite(cursor.Enclosed(), scope);
    return Concat("((", type, ")(", Rewrite(cursor.Enclosed(), scope), "))");
  }
  if (const std::optional<Known> type = scope.TypeAt(cursor)) {
    if (cursor.Peek() != "(") return DefineType(*type);
    return RewriteConversion(*type, cursor.Enclosed(), scope);
  }
  if (const std::optional<int64_t> number = scope.NamedIntegerAt(cursor)) {
    return *number < 0 ? Concat("(", *number, ")") : Concat(*number);
  }
  if (std::optional<std::string> name = RewriteDefinedName(cursor, scope)) return *std::move(name);
  return std::string(SpellingInC(cursor.Next()));
}

std::string Translator::RewriteBranch(Cursor& cursor, Scope& scope) {
  cursor.Take(2);
  const bool holds = scope.Evaluate(cursor.Enclosed()) != 0;
  const Tokens if_true = StatementAt(cursor);
  const Tokens if_false = cursor.Accept("else") ? StatementAt(cursor) : Tokens();
  const std::string text = Rewrite(holds ? if_true : if_false, scope);
  // As the body of a loop or of an `else`, it has to leave a statement behind.
  return text.empty() ? "{}" : text;
}

std::string Translator::RewriteConversion(const Known& type, Tokens operands, Scope& scope) {
  const std::string text = Rewrite(operands, scope);
  if (type.family != "Complex") return Concat("((", DefineType(type), ")(", text, "))");
  const bool is_real = Cursor(operands).Before(",").size() == operands.size();
  return Concat(Define(context_.Find("MakeComplex").front(), type.arguments), "(", text,
                is_real ? ", 0)" : ")");
}

std::optional<std::string> Translator::RewriteDefinedName(Cursor& cursor, const Scope& scope) {
  const Token& token = cursor.front();
  if (token.prefix == Token::Prefix::kRoot) return std::nullopt;
  for (const Definition& definition : context_.Find(token.text)) {
    Cursor after = cursor;
    after.Next();
    std::vector<Known> arguments = scope.ArgumentsAt(after, definition);
    // A variable may have a function's name.
    if (definition.kind == Definition::Kind::kFunction && after.Peek() != "(") break;
    if (const Known* first = scope.first_type(); arguments.empty() && first != nullptr) {
      const bool of_parts = token.prefix == Token::Prefix::kStd && first->family == "Complex";
      if (!definition.parameters.empty()) arguments = {of_parts ? first->arguments[0] : *first};
    }
    // With no arguments to test, the name is one of the device's own functions.
    if (!definition.requirement.empty() &&
        (arguments.empty() ||
         Scope(context_, definition, arguments).Evaluate(definition.requirement) == 0)) {
      continue;
    }
    cursor = after;
    if (definition.kind != Definition::Kind::kConstant) return Define(definition, arguments);
    Scope inside(context_, definition, arguments);
    const std::string value = Rewrite(definition.body, inside);
    // Where there is no double, compilers take such a number as a float.
    if (definition.type[0].text == "double") return Concat("(", value, ")");
    return Concat("((", Rewrite(definition.type, inside), ")(", value, "))");
  }
  // What is left of `exp<double>(x)` is the device's own function.
  if (cursor.Peek(1) != "<" || context_.Find(token.text).empty()) return std::nullopt;
  cursor.Next();
  cursor.Enclosed();
  return std::string(token.text);
}

std::string Translator::Define(const Definition& definition, std::span<const Known> arguments) {
  std::string name = InstanceName(definition.name, arguments);
  if (signatures_.contains(name)) return name;
  Scope scope(context_, definition, arguments);
  const std::string type(absl::StripAsciiWhitespace(Rewrite(definition.type, scope)));
  const std::string& signature = signatures_[name] = Rewrite(definition.signature, scope);
  const std::string body = Rewrite(definition.body, scope);
  if (definition.kind == Definition::Kind::kFunction) {
    definitions_ += Concat("KR_FUNCTION ", type, " ", name, "(",
                           signature.empty() ? "void" : signature, ") {", body, "\n}\n");
  } else if (definition.kind == Definition::Kind::kTable) {
    definitions_ +=
        Concat("static KR_CONSTANT const ", type, " ", name, signature, " =", body, ";\n");
  } else {
    const std::string alignment =
        type.empty() ? "" : Concat("__attribute__((aligned(", type, "))) ");
    definitions_ += Concat("typedef struct ", alignment, "{", body, "\n} ", name, ";\n");
  }
  return name;
}

std::string Translator::DefineType(const Known& type) {
  if (type.definition != nullptr) return Define(*type.definition, type.arguments);
  uses_float64_ |= type.text == "double";
  if (type.family == "Vector" && signatures_.try_emplace(type.text).second) {
    definitions_ += Concat("KR_VECTOR(", type.text, ", ", DefineType(type.arguments[0]), ", ",
                           type.arguments[1].text, ");\n");
  }
  return type.text;
}

}  // namespace keyrail::codegen
