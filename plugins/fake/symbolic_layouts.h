// Layouts in which an input's sizes are variables.
#pragma once

#include <string_view>

#include "keyrail/sdk/tensor.h"
#include "plugins/fake/symbolic/symbols.h"

namespace keyrail::fake {

struct SymbolicLayout {
  SizeVector shape;
  SizeVector strides;
  // Numbers stay numbers, so the offset means what it does for a concrete trace.
  Size offset;
  // Of a storage that holds this tensor and nothing else, if the example's does.
  std::optional<Size> nbytes;
};

// The present value of a size of an example, which may itself belong to an outer trace.
int64_t ExampleOf(Size size);

// `axes` is an `int[]?` argument, in which none means all. `source` names the tensor in guards.
// `min_size` is the least value that a variable size may take later.
SymbolicLayout Generalize(Symbols& symbols, const KrTensor* example, std::string_view source,
                          const KrValue& axes, int64_t min_size);

}  // namespace keyrail::fake
