// What is known of the kernel language before the device's compiler sees it: types, and integers.
#pragma once

#include <optional>
#include <set>

#include "plugins/codegen/language/library.h"

namespace keyrail::codegen {

// A type or an integer, as a template's argument is.
struct Known {
  std::string text;                        // As C writes it.
  std::string_view family;                 // "Complex" for `Complex<float>`; empty for an integer.
  const Definition* definition = nullptr;  // Of a struct.
  std::vector<Known> arguments;

  bool is_type() const { return !family.empty(); }
};

// The name of one instance of a template.
std::string InstanceName(std::string_view name, std::span<const Known> arguments);

// What one kernel's text can refer to.
struct Context {
  // Its own definitions hide the built-in ones.
  std::span<const Definition> Find(std::string_view name) const;

  const Library& own;
  std::string_view preamble;
};

// The inside of one instance of a definition. Each `...At` passes what it reads, and leaves the
// cursor alone if it gives nothing.
class Scope {
 public:
  explicit Scope(const Context& context) : context_(&context) {}
  Scope(const Context& context, const Definition& definition, std::span<const Known> arguments);

  void Bind(std::string_view name, Known meaning) { bindings_[name] = std::move(meaning); }
  // For a local constant that the device's compiler works out.
  void Hide(std::string_view name) { hidden_.insert(name); }
  bool IsHidden(std::string_view name) const { return hidden_.contains(name); }
  // What a template with no arguments is called with, or null.
  const Known* first_type() const { return first_type_ ? &*first_type_ : nullptr; }

  std::optional<Known> TypeAt(Cursor& cursor) const;
  // A name that stands for an integer.
  std::optional<int64_t> NamedIntegerAt(Cursor& cursor) const;
  // `<...>`, if the definition is a template's and that follows.
  std::vector<Known> ArgumentsAt(Cursor& cursor, const Definition& definition) const;
  int64_t Evaluate(Tokens expression) const;

 private:
  std::vector<Known> ListAt(Cursor& cursor) const;
  // Inside `<...>`, a `>` ends the expression.
  int64_t ExpressionAt(Cursor& cursor, bool in_list) const;
  int64_t OperationAt(Cursor& cursor, bool in_list, int least_precedence) const;
  int64_t OperandAt(Cursor& cursor) const;

  const Context* context_;
  std::map<std::string_view, Known> bindings_;
  std::set<std::string_view> hidden_;
  std::optional<Known> first_type_;
};

}  // namespace keyrail::codegen
