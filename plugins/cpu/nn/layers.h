// What the kernels of layers share.
#pragma once

#include <initializer_list>

#include "plugins/cpu/common/staging.h"
#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {

// Calls `body.operator()<T>()` with the C++ type of a LayerDType.
template <typename Body>
void VisitLayerDType(KrDType dtype, const Body& body) {
  if (dtype == KR_DTYPE_FLOAT32) return body.template operator()<float>();
  body.template operator()<double>();
}

inline void Apply(MapLoop loop, void* out, std::initializer_list<const void*> in, uint32_t repeated,
                  int64_t count) {
  loop(out, in.begin(), repeated, count);
}

// The elements of an optional vector as a dense run of `dtype`, or null.
inline const void* StageVector(const KrValue& vector, KrDType dtype, Scratch& scratch) {
  if (vector.tag == KR_NONE) return nullptr;
  return StageInput(RepeatedRow(vector.as.tensor, 1), dtype, scratch).data;
}

}  // namespace keyrail::cpu
