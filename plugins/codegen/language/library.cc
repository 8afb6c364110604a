#include "plugins/codegen/language/library.h"

#include "absl/base/no_destructor.h"
#include "keyrail/sdk/error.h"

namespace keyrail::codegen {
namespace {

void ReadTemplateHead(Cursor& cursor, Definition& definition) {
  if (!cursor.Accept("template")) return;
  for (Cursor list(cursor.Enclosed()); !list.done(); list.Accept(",")) {
    definition.parameters.push_back(list.Before(",").back().text);
  }
  if (cursor.Accept("requires")) definition.requirement = cursor.Enclosed();
}

// A function, a constant or a table.
void ReadDeclaration(Cursor& cursor, Definition& definition) {
  cursor.Accept("inline");
  cursor.Accept("constexpr");
  size_t name = 0;
  for (; cursor.Peek(name + 1).find_first_of("([=") != 0; ++name) {
    if (cursor.Peek(name).empty()) cursor.Reject("expected a definition");
  }
  definition.type = cursor.Take(name);
  definition.name = cursor.Next();
  if (cursor.Peek() == "(") {
    definition.signature = cursor.Enclosed();
    definition.body = cursor.Enclosed();
    return;
  }
  definition.signature = cursor.Before("=");
  definition.kind =
      definition.signature.empty() ? Definition::Kind::kConstant : Definition::Kind::kTable;
  cursor.Expect("=");
  definition.body = cursor.Before(";");
}

}  // namespace

Library::Library(std::string text) : text_(std::move(text)), tokens_(Tokenize(text_)) {
  for (Cursor cursor(tokens_); !cursor.done();) {
    if (cursor.Accept("namespace")) {
      cursor.Before("{");
      cursor.Next();
    } else if (cursor.Accept("enum")) {
      ReadEnumeration(cursor);
    } else if (cursor.Accept("static_assert")) {
      cursor.Enclosed();
    } else if (!cursor.Accept("}") && !cursor.Accept(";")) {
      ReadDefinition(cursor);
    }
  }
}

void Library::ReadDefinition(Cursor& cursor) {
  Definition definition;
  ReadTemplateHead(cursor, definition);
  if (cursor.Accept("struct")) {
    definition.kind = Definition::Kind::kStruct;
    if (cursor.Accept("alignas")) definition.type = cursor.Enclosed();
    definition.name = cursor.Next();
    definition.body = cursor.Enclosed();
  } else if (cursor.Accept("using")) {
    definition.kind = Definition::Kind::kAlias;
    definition.name = cursor.Next();
    cursor.Expect("=");
    definition.body = cursor.Before(";");
  } else {
    ReadDeclaration(cursor, definition);
  }
  std::vector<Definition>& namesakes = definitions_[definition.name];
  if (!namesakes.empty() && namesakes.back().requirement.empty()) {
    cursor.Reject(Concat("`", definition.name, "` is defined twice"));
  }
  namesakes.push_back(std::move(definition));
}

void Library::ReadEnumeration(Cursor& cursor) {
  cursor.Before("{");
  int64_t number = 0;
  for (Cursor list(cursor.Enclosed()); !list.done(); list.Accept(",")) {
    const std::string_view name = list.Next();
    if (list.Accept("=")) number = std::stoll(std::string(list.Next()), nullptr, 0);
    if (!Find(name).empty()) list.Reject(Concat("`", name, "` is defined twice"));
    definitions_[name].push_back(
        {.kind = Definition::Kind::kEnumerator, .name = name, .number = number++});
  }
}

std::span<const Definition> Library::Find(std::string_view name) const {
  const auto found = definitions_.find(name);
  return found != definitions_.end() ? found->second : std::span<const Definition>();
}

const Library& BuiltInLibrary() {
  static const absl::NoDestructor<Library> library(Concat(EmbeddedText(), FormulasText()));
  return *library;
}

}  // namespace keyrail::codegen
