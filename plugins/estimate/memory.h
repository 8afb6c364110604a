// Counts the bytes of fake storages while they live, as the allocator counts real ones.
#pragma once

#include <memory>
#include <mutex>

#include "keyrail/sdk/call.h"

namespace keyrail::estimate {

// Doubles, since fake storages can add up to more than any integer holds.
struct MemoryTotals {
  double arguments = 0;
  double captured = 0;
  double live = 0;  // Of the storages that the function made.
  double peak = 0;  // The most that `live` has been.
};

class Memory {
 public:
  // A graph's plan answers for the bytes of a storage that is kPlanned.
  enum class Use : uint8_t { kArgument, kCaptured, kMade, kCopy, kUncounted, kPlanned };

  // Its notes on storages are attachments of `owner`.
  Memory(KrObject* owner, const KrDevice* device) : owner_(owner), device_(device) {}

  // Counts the tensor's storage, unless it has been met before and has not grown since.
  void Meet(const KrTensor* tensor, Use use);
  // Counts the tensor's storage as made, if it was planned.
  void TakeOverFromPlan(const KrTensor* tensor);
  // Counts bytes that belong to no storage, or stops counting them.
  void Hold(double change);
  // A fake on the device with the layout of this one, which has been met. Tensors that share a
  // storage get fakes that do. Call it where calls go straight to fake mode.
  Tensor OnDevice(KrTensor* fake);
  MemoryTotals totals() const;

 private:
  struct Ledger {
    std::mutex mutex;  // A storage can die on any thread, and after the estimate.
    MemoryTotals totals;
  };
  struct Entry;

  KrObject* owner_;
  const KrDevice* device_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
};

// A row-major fake. Call it where calls go straight to fake mode.
Tensor EmptyFake(const KrDevice* device, KrDType dtype, Sizes shape);

}  // namespace keyrail::estimate
