#include "plugins/codegen/language/scope.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "keyrail/sdk/error.h"

namespace keyrail::codegen {
namespace {

// The size of a type that every dialect has, or 0.
int SizeOfPlainType(std::string_view name) {
  constexpr std::pair<std::string_view, int> kSizes[] = {
      {"bool", 1},     {"int8_t", 1},   {"uint8_t", 1}, {"int16_t", 2},
      {"uint16_t", 2}, {"int", 4},      {"int32_t", 4}, {"uint32_t", 4},
      {"int64_t", 8},  {"uint64_t", 8}, {"float", 4},   {"double", 8}};
  const auto* found = std::ranges::find(kSizes, name, [](const auto& row) { return row.first; });
  return found != std::end(kSizes) ? found->second : 0;
}

struct BinaryOperator {
  std::string_view text;
  int precedence;
  int64_t (*apply)(int64_t, int64_t);
};

#define KEYRAIL_BINARY(op, precedence) \
  {#op, precedence, [](int64_t a, int64_t b) -> int64_t { return a op b; }}
// Both sides of a condition are worked out, so a zero divisor has to be harmless.
#define KEYRAIL_DIVISION(op) \
  {#op, 8, [](int64_t a, int64_t b) -> int64_t { return b != 0 ? a op b : 0; }}
constexpr BinaryOperator kBinaryOperators[] = {
    KEYRAIL_BINARY(||, 1), KEYRAIL_BINARY(&&, 2), KEYRAIL_BINARY(&, 3),  KEYRAIL_BINARY(==, 4),
    KEYRAIL_BINARY(!=, 4), KEYRAIL_BINARY(<, 5),  KEYRAIL_BINARY(<=, 5), KEYRAIL_BINARY(>, 5),
    KEYRAIL_BINARY(>=, 5), KEYRAIL_BINARY(<<, 6), KEYRAIL_BINARY(+, 7),  KEYRAIL_BINARY(-, 7),
    KEYRAIL_BINARY(*, 8),  KEYRAIL_DIVISION(/),   KEYRAIL_DIVISION(%)};
#undef KEYRAIL_BINARY
#undef KEYRAIL_DIVISION

}  // namespace

std::string InstanceName(std::string_view name, std::span<const Known> arguments) {
  std::string whole(name);
  for (const Known& argument : arguments) whole += Concat("_", argument.text);
  return absl::StrReplaceAll(whole, {{"::", ""}, {"-", "minus"}});
}

std::span<const Definition> Context::Find(std::string_view name) const {
  const std::span<const Definition> found = own.Find(name);
  return found.empty() ? BuiltInLibrary().Find(name) : found;
}

Scope::Scope(const Context& context, const Definition& definition, std::span<const Known> arguments)
    : context_(&context) {
  if (arguments.size() != definition.parameters.size()) {
    Cursor(definition.body)
        .Reject(Concat("`", definition.name, "` takes ", definition.parameters.size(),
                       " template arguments, not ", arguments.size()));
  }
  for (size_t i = 0; i < arguments.size(); ++i) Bind(definition.parameters[i], arguments[i]);
  if (!arguments.empty() && arguments[0].is_type()) first_type_ = arguments[0];
}

std::optional<Known> Scope::TypeAt(Cursor& cursor) const {
  const std::string_view name = cursor.Peek();
  if (const auto bound = bindings_.find(name); bound != bindings_.end()) {
    if (!bound->second.is_type()) return std::nullopt;
    cursor.Next();
    return bound->second;
  }
  if (SizeOfPlainType(name) != 0) return Known{std::string(cursor.Next()), name};
  if (cursor.Accept("conditional_t")) {
    const std::vector<Known> list = ListAt(cursor);
    return list.at(list[0].text != "0" ? 1 : 2);
  }
  if (cursor.Accept("Vector")) {
    const std::vector<Known> list = ListAt(cursor);
    return list.at(1).text == "1" ? list[0] : Known{InstanceName(name, list), name, nullptr, list};
  }
  for (const Definition& definition : context_->Find(name)) {
    const bool is_struct = definition.kind == Definition::Kind::kStruct;
    if (!is_struct && definition.kind != Definition::Kind::kAlias) break;
    cursor.Next();
    const std::vector<Known> arguments = ArgumentsAt(cursor, definition);
    if (is_struct) return Known{InstanceName(name, arguments), name, &definition, arguments};
    Cursor body(definition.body);
    return Scope(*context_, definition, arguments).TypeAt(body);
  }
  return std::nullopt;
}

std::optional<int64_t> Scope::NamedIntegerAt(Cursor& cursor) const {
  const std::string_view name = cursor.Peek();
  if (const auto bound = bindings_.find(name); bound != bindings_.end()) {
    if (bound->second.is_type()) return std::nullopt;
    cursor.Next();
    return std::stoll(bound->second.text);
  }
  if (cursor.Accept("is_same_v")) {
    const std::vector<Known> list = ListAt(cursor);
    return list[0].text == list.at(1).text;
  }
  if (cursor.Accept("defined")) {
    return DefinesMacro(context_->preamble, Cursor(cursor.Enclosed()).Next());
  }
  for (const Definition& definition : context_->Find(name)) {
    if (definition.kind == Definition::Kind::kEnumerator) {
      cursor.Next();
      return definition.number;
    }
    if (definition.kind == Definition::Kind::kConstant &&
        (definition.type[0].text == "int" || definition.type[0].text == "bool")) {
      cursor.Next();
      return Scope(*context_, definition, ArgumentsAt(cursor, definition))
          .Evaluate(definition.body);
    }
  }
  return std::nullopt;
}

std::vector<Known> Scope::ArgumentsAt(Cursor& cursor, const Definition& definition) const {
  if (definition.parameters.empty() || cursor.Peek() != "<") return {};
  return ListAt(cursor);
}

std::vector<Known> Scope::ListAt(Cursor& cursor) const {
  std::vector<Known> list;
  cursor.Expect("<");
  do {
    const std::optional<Known> type = TypeAt(cursor);
    list.push_back(type ? *type : Known{Concat(ExpressionAt(cursor, /*in_list=*/true))});
  } while (cursor.Accept(","));
  cursor.Expect(">");
  return list;
}

int64_t Scope::Evaluate(Tokens expression) const {
  Cursor cursor(expression);
  const int64_t value = ExpressionAt(cursor, /*in_list=*/false);
  if (!cursor.done()) cursor.Reject("a constant cannot go on like this");
  return value;
}

int64_t Scope::ExpressionAt(Cursor& cursor, bool in_list) const {
  const int64_t condition = OperationAt(cursor, in_list, 1);
  if (!cursor.Accept("?")) return condition;
  const int64_t if_true = ExpressionAt(cursor, in_list);
  cursor.Expect(":");
  const int64_t if_false = ExpressionAt(cursor, in_list);
  return condition != 0 ? if_true : if_false;
}

int64_t Scope::OperationAt(Cursor& cursor, bool in_list, int least_precedence) const {
  int64_t value = OperandAt(cursor);
  while (!in_list || cursor.Peek() != ">") {
    const auto* found = std::ranges::find(kBinaryOperators, cursor.Peek(), &BinaryOperator::text);
    if (found == std::end(kBinaryOperators) || found->precedence < least_precedence) break;
    cursor.Next();
    value = found->apply(value, OperationAt(cursor, in_list, found->precedence + 1));
  }
  return value;
}

int64_t Scope::OperandAt(Cursor& cursor) const {
  if (cursor.Accept("!")) return OperandAt(cursor) == 0 ? 1 : 0;
  if (cursor.Accept("-")) return -OperandAt(cursor);
  if (cursor.Accept("true")) return 1;
  if (cursor.Accept("false")) return 0;
  if (cursor.Peek() == "(") return Evaluate(cursor.Enclosed());
  if (absl::ascii_isdigit(cursor.front().text[0])) {
    return std::stoll(std::string(cursor.Next()), nullptr, 0);
  }
  if (cursor.Accept("sizeof")) {
    Cursor inside(cursor.Enclosed());
    const Known type = TypeAt(inside).value_or(Known());
    const int size = type.family == "Complex" ? 2 * SizeOfPlainType(type.arguments[0].text)
                                              : SizeOfPlainType(type.text);
    if (size == 0) cursor.Reject("only the size of a number's type is a constant");
    return size;
  }
  const std::optional<int64_t> named = NamedIntegerAt(cursor);
  if (!named) cursor.Reject("expected an integer constant");
  return *named;
}

}  // namespace keyrail::codegen
