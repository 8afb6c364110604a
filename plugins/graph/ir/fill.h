// Hands a struct of the C ABI to a caller whose header may be older or newer than ours.
#pragma once

#include <cstring>

#include "keyrail/sdk/error.h"

namespace keyrail::graph {

// Fills as much of a struct of the caller's as it has room for.
template <typename T>
void Fill(T* out, T filled) {
  if (out == nullptr || out->size < sizeof(out->size)) {
    Fail(KR_ERROR_VALUE, "set `size` in the struct that is to be filled");
  }
  filled.size = out->size;
  if (out->size >= sizeof(T)) [[likely]] {
    *out = filled;
  } else {
    std::memcpy(out, &filled, out->size);
  }
}

}  // namespace keyrail::graph
