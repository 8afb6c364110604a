// Floats to quantized weights and back, in the format that the operator `dequantize` describes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "keyrail/sdk/half.h"
#include "libs/loops/matrix.h"

namespace keyrail::loops {

// Quantizes each row of a float32 matrix with dense rows as one group, by the steps in
// libs/quantized/search.h. Stops at an element that `quantize` refuses in a weight of `dtype`, and
// gives its row-major position. Gives -1 if there is none.
int64_t QuantizeGroups(const Matrix& groups, KrDType dtype, int bits, std::byte* codes,
                       Float16* scales);

// A borrowed weight whose tensors are all contiguous.
struct QuantizedWeight {
  const std::byte* codes;
  Matrix scales;   // One row.
  Matrix offsets;  // The same, or with no data.
  int bits;
  int64_t group_size;
};

// Writes the `count` weights from the row-major position `first` on. At 4 bits both are even.
void DequantizeRun(float* out, const QuantizedWeight& weight, int64_t first, int64_t count);

}  // namespace keyrail::loops
