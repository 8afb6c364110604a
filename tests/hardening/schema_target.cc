// Defines an operator from arbitrary text, and checks what the host makes of it.
#include <string>
#include <vector>

#include "keyrail/sdk/plugin.h"
#include "tests/hardening/fuzzing.h"

namespace keyrail::test {
namespace {

void Verify(bool holds, const char* what, std::string_view schema) {
  if (!holds) throw std::logic_error(Concat(what, ": ", schema));
}

// 0 if the schema is refused.
KrRegistration TryDefine(const std::string& text, uint32_t derive) {
  try {
    return Registrar().Define(text.c_str(), nullptr, 0, derive);
  } catch (const Error& error) {
    if (error.code() != KR_ERROR_VALUE) throw;
    return 0;
  }
}

const KrOp* OpNamedIn(std::string_view text) {
  std::string name(text.substr(0, text.find('(')));
  std::erase_if(name, [](unsigned char c) { return c <= ' '; });
  return api->op_find(name.c_str());
}

void CheckSchema(const KrOp* op) {
  const KrSchema& schema = *op->schema;
  const char* text = schema.text;
  Verify(schema.num_args <= KR_MAX_ARGS && schema.num_results <= KR_MAX_RESULTS, "too long", text);
  for (const KrParam& result : std::span(schema.results, schema.num_results)) {
    Verify(result.alias >= -1 && result.alias < schema.num_args, "an alias of nothing", text);
  }
  for (const KrParam& arg : std::span(schema.args, schema.num_args)) {
    if ((arg.flags & KR_PARAM_DEFAULT) == 0) continue;
    Verify(((arg.tags >> arg.default_value.tag) & 1) != 0, "a default of another type", text);
  }
  // It has no kernel, so a call can only fill in the defaults and fail.
  Results results(schema.num_results);
  KrError* error = api->call(op, nullptr, 0, results.data());
  Verify(error != nullptr, "it ran with no kernel", text);
  api->error_free(error);
}

}  // namespace

bool TrySchema(std::string_view bytes) {
  const std::string text(bytes.substr(0, bytes.find('\0')));
  std::string printed;
  for (const uint32_t derive : {0, +KR_DERIVE_IN_PLACE, +KR_DERIVE_OUT}) {
    const KrRegistration registration = TryDefine(text, derive);
    if (registration == 0 && derive == 0) return false;
    if (registration == 0) continue;
    const KrOp* op = OpNamedIn(text);
    Verify(op != nullptr, "it is not there under its name", text);
    for (const KrOp* form : {op, op->schema->in_place, op->schema->out, op->schema->pure}) {
      if (form != nullptr) CheckSchema(form);
    }
    printed = op->schema->text;
    api->unregister(registration);
  }
  const KrRegistration again = TryDefine(printed, 0);
  Verify(again != 0 && OpNamedIn(printed)->schema->text == printed, "it does not read back",
         printed);
  api->unregister(again);
  return true;
}

}  // namespace keyrail::test
