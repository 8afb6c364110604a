// A value that stays in a device's own form from the part that makes it to the parts that read it.
//
// To the host it is an ordinary tensor, on a storage that has room for either form. So its views
// need no special care, and restoring it in place restores them too.
#pragma once

#include <memory>

#include "keyrail/compile.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct KeptValue {
  // A new tensor with the layout of that one, at offset 0, and its elements.
  Tensor PlainCopy(const KrTensor* tensor) const;
  // Puts the elements where the tensor's layout says.
  void Restore(const KrTensor* tensor) const;

  ValueId id = kNobody;
  int64_t nbytes = 0;
  bool is_asynchronous = false;
  KrError* (*restore)(void* data, const KrTensor* kept, KrTensor* plain, void* stream) = nullptr;
  void* data = nullptr;
  std::shared_ptr<void> owner;  // Destroys `data`.
};

}  // namespace keyrail::graph
