#pragma once

#include <atomic>

#include "keyrail/keyrail.h"

namespace keyrail::core {

// The slots of one tensor or storage. One null pointer until the first is set.
class Attachments {
 public:
  Attachments() = default;
  Attachments(const Attachments&) = delete;
  Attachments& operator=(const Attachments&) = delete;
  ~Attachments() {
    if (Slots* slots = slots_.load(std::memory_order_relaxed)) Delete(slots);
  }

  static Attachments& Of(KrObject* tensor_or_storage);

  bool ever_set() const { return slots_.load(std::memory_order_relaxed) != nullptr; }
  void Set(KrObject* owner, const KrValue& value);
  KrValue Get(const KrObject* owner) const;
  void Visit(KrVisitor visitor, void* context) const;

 private:
  struct Slots;
  static void Delete(Slots* slots);

  std::atomic<Slots*> slots_ = nullptr;
};

}  // namespace keyrail::core
