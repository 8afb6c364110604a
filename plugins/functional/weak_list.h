#pragma once

#include <vector>

#include "keyrail/sdk/object.h"

namespace keyrail::functional {

// Objects in the order of their arrival, held weakly. Its size follows the number that are alive.
template <typename T>
class WeakList {
 public:
  void Add(T* object) {
    if (items_.size() == items_.capacity()) {
      std::erase_if(items_, [](const WeakRef<T>& item) { return item.expired(); });
      items_.reserve(2 * items_.size() + 4);
    }
    items_.emplace_back(object);
  }

  // Calls `visit(Ref<T>)` on those that are alive, and forgets them all.
  template <typename Visit>
  void Drain(Visit&& visit) {
    for (const WeakRef<T>& item : items_) {
      if (Ref<T> object = item.Lock()) visit(std::move(object));
    }
    items_.clear();
  }

 private:
  std::vector<WeakRef<T>> items_;
};

}  // namespace keyrail::functional
