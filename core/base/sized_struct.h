#pragma once

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/error.h"

namespace keyrail::core {

// Copies a struct that starts with its size, which may be older or newer than ours.
template <typename Def>
Def CopySized(const Def* given, const char* name) {
  if (given == nullptr || given->size <= sizeof(given->size)) {
    Fail(KR_ERROR_PLUGIN, name, ".size must be set to sizeof(", name, ")");
  }
  Def def{};
  std::memcpy(&def, given, std::min<size_t>(given->size, sizeof(def)));
  def.size = sizeof(def);
  return def;
}

}  // namespace keyrail::core
