// Schemas: parsing, printing, and the form that the ABI hands out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "keyrail/sdk/value.h"

namespace keyrail::core {

struct ParamSpec {
  std::string name;
  KrType type = KR_TYPE_TENSOR;
  uint32_t flags = 0;
  char alias = 0;  // The letter of Tensor(a).
  std::string default_text;
  Value default_value;

  bool is_mutated() const { return (flags & KR_PARAM_MUTATED) != 0; }
};

struct SchemaSpec {
  std::string name;
  std::vector<ParamSpec> args;
  std::vector<ParamSpec> results;
};

// A fault is reported with its position.
SchemaSpec ParseSchema(std::string_view text);
std::string PrintSchema(const SchemaSpec& spec);
// "SymInt[]?"
std::string PrintType(KrType type, uint32_t flags, char alias = 0);

struct Schema : KrSchema {
  // Adds the tags that follow from the spec.
  Schema(SchemaSpec parsed, uint64_t given_tags);
  Schema(const Schema&) = delete;
  Schema& operator=(const Schema&) = delete;

  const SchemaSpec spec;
  const std::string printed;
  std::string own_doc;
  std::vector<KrParam> params;  // Arguments, then results.
  uint32_t mutated_args = 0;    // One bit each.
  bool returns_one_tensor = false;
  int device_arg = -1;  // The one that decides, with KR_OP_DEVICE_ARGUMENT.
};

}  // namespace keyrail::core
