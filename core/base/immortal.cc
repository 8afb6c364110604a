#include "core/base/immortal.h"

#include <atomic>

namespace keyrail::core {

void KeepForever(std::shared_ptr<const void> owner) {
  struct Node {
    std::shared_ptr<const void> owner;
    Node* next;
  };
  static std::atomic<Node*> head = nullptr;
  auto* node = new Node{std::move(owner), head.load()};
  while (!head.compare_exchange_weak(node->next, node)) {
  }
}

}  // namespace keyrail::core
