// One instance of fake mode: which tensors are its own, and the twins of those that are not.
#pragma once

#include <cstddef>
#include <mutex>
#include <string_view>

#include "keyrail/sdk/call.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/fake/symbolic/symbols.h"

namespace keyrail::fake {

// Set once, when the plugin loads.
inline const KrKey* twins_key = nullptr;
inline const KrKey* fake_key = nullptr;

inline bool IsFake(const KrTensor* tensor) { return (tensor->keys & fake_key->mask) != 0; }

// Remembers a twin for each original without keeping the original alive.
template <typename T, typename Twin>
class TwinTable {
 public:
  // Empty until it is assigned. The reference lasts until the next call.
  Twin& operator[](T* original) {
    if (entries_.size() >= sweep_at_) {
      entries_.erase_if([](const auto& entry) { return entry.second.original.expired(); });
      sweep_at_ = 2 * entries_.size() + kMinSweep;
    }
    const auto [entry, added] = entries_.try_emplace(original);
    if (added) entry->second.original = WeakRef<T>(original);
    return entry->second.twin;
  }

 private:
  static constexpr size_t kMinSweep = 64;

  struct Entry {
    WeakRef<T> original;  // Also keeps the key's address from being reused.
    Twin twin;
  };

  HashMap<const T*, Entry> entries_;
  size_t sweep_at_ = kMinSweep;
};

class FakeMode {
 public:
  static constexpr char kTypeName[] = "fake mode";

  // An isolated mode treats the fakes of other modes like real tensors, so that nothing done in it
  // shows outside. It serves one trace, and remembers the original of each twin for it.
  explicit FakeMode(bool isolated) : isolated_(isolated) {}

  bool Owns(KrTensor* tensor);
  // Makes a tensor with no data one of this mode's fakes.
  void Adopt(KrTensor* tensor);
  // The tensor itself if the mode owns it; otherwise the same fake each time.
  Tensor Twin(KrTensor* tensor);
  // A new fake that shares its storage with the twin.
  Tensor Alias(KrTensor* tensor);
  // Null unless this mode is isolated and made `twin` in `Twin`.
  Tensor Original(KrTensor* twin);
  // A list of all that `Original` can give, in no order.
  Value Originals();

  // The owner of the sizes that a call leaves unknown. Modes that are not isolated take each
  // other's fakes, so they have one owner between them, unless they have made variables.
  Symbols& SymbolsFor(std::span<const KrValue> args);
  // Null if the mode has made no symbol.
  Symbols* symbols() const { return symbols_.load(std::memory_order_acquire); }
  // An `Alias` whose sizes along `axes`, an `int[]?`, are new variables.
  Tensor Symbolic(KrTensor* tensor, std::string_view source, const KrValue& axes, int64_t min_size);
  // A new variable of any sign.
  Size Symbol(const KrValue& example, std::string_view source);

 private:
  struct StorageTwin {
    Storage storage;
    KrSize original_bytes = 0;  // The twin's own size changes if it grows or becomes symbolic.
  };

  Symbols& MakeSymbols(bool own);
  KrStorage* TwinStorage(KrStorage* original);
  Tensor NewFake(KrStorage* storage, const KrTensor* like, const KrLayout& layout);

  const bool isolated_;
  std::mutex mutex_;
  Object symbols_object_;
  std::atomic<Symbols*> symbols_ = nullptr;
  TwinTable<KrTensor, Tensor> tensors_;
  TwinTable<KrStorage, StorageTwin> storages_;
  HashMap<const KrTensor*, std::pair<Tensor, Tensor>> twins_and_originals_;
};

}  // namespace keyrail::fake
