// Remembers what a mode has worked out from an operator's attributes, since reading one takes a
// lock.
#pragma once

#include "keyrail/sdk/error.h"
#include "libs/hash_table/hash_table.h"
#include "libs/per_thread/per_thread.h"

namespace keyrail {

// `kLookUp(op)`, which each thread runs once for as long as the registry stays the same.
template <auto kLookUp>
auto CachedFor(const KrOp* op) {
  struct Cache {
    uint64_t version = 0;
    HashMap<const KrOp*, decltype(kLookUp(op))> entries;
  };
  Cache& cache = PerThread<Cache>();
  if (const uint64_t version = api->registry_version(); version != cache.version) {
    cache.entries.clear();
    cache.version = version;
  }
  if (const auto found = cache.entries.find(op); found != cache.entries.end()) return found->second;
  return cache.entries[op] = kLookUp(op);
}

}  // namespace keyrail
