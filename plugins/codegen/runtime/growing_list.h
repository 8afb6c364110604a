// A few immortal things, which any thread finds without a lock.
#pragma once

#include <atomic>
#include <utility>

namespace keyrail::codegen {

template <typename T>
class GrowingList {
 public:
  // The newest that matches, or null.
  T* Find(const auto& matches) const {
    for (Link* link = newest_.load(); link != nullptr; link = link->older) {
      if (matches(link->item)) return &link->item;
    }
    return nullptr;
  }

  // One thread at a time may add.
  template <typename... Args>
  T& Add(Args&&... args) {
    auto* link = new Link{T(std::forward<Args>(args)...), newest_.load()};
    newest_ = link;
    return link->item;
  }

 private:
  struct Link {
    T item;
    Link* older;
  };

  std::atomic<Link*> newest_ = nullptr;
};

}  // namespace keyrail::codegen
