// Copies of tensors on the host, which nothing that the program does later can change.
#pragma once

#include <vector>

#include "keyrail/sdk/tensor.h"

namespace keyrail::verify {

using Tensors = std::vector<Tensor>;

// Some operators depend on where a tensor lies in its storage, and can read all of that.
enum class Reach : bool { kElements, kWholeStorage };

// The copies have the strides of the originals, and overlap each other as those do. It waits for
// the current stream.
Tensors Snapshot(const Tensors& tensors, Reach reach = Reach::kElements);

}  // namespace keyrail::verify
