// A shape rule lays out symbolic sizes as if each were at least 2. If one turns out smaller, eager
// may pick other strides wherever nothing steps along them. No element depends on those, so that
// needs guards only once the function reads them.
#pragma once

#include <vector>

#include "plugins/proxy/symbols.h"

namespace keyrail::proxy {

// The usual guards leave a stride free only where nothing steps along it.
bool MayHaveFreeStrides(const KrTensor* tensor);

class FreeStrides {
 public:
  // Guards the sizes that the tensor's strides and offset follow from. `id` is its value, or
  // kNobody for a tensor that a mode above has made.
  void Settle(const Graph& graph, const SymbolTable& symbols, const KrTensor* tensor, ValueId id);

 private:
  // For the first few values: whether each, and all that it comes from, has only sizes that are
  // numbers or at least 2.
  std::vector<bool> is_settled_;
};

}  // namespace keyrail::proxy
