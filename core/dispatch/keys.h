// Dispatch keys and their order.
#pragma once

#include <string_view>
#include <vector>

#include "core/dispatch/thread_state.h"

namespace keyrail::core {

// Immutable and immortal. The arrays are indexed by bit.
struct KeyOrder {
  std::vector<const KrKey*> keys;  // Outermost first.
  uint64_t outer[kMaxKeys] = {};   // The keys that come before each.
  uint64_t reentrant = 0;
  uint64_t spreading = 0;
};

void DefineKey(KrPlugin* plugin, const KrKeyDef* def);
const KrKey* InternKey(std::string_view name);
const KeyOrder& CurrentKeyOrder();

}  // namespace keyrail::core
