#include "plugins/proxy/optional_copies.h"

namespace keyrail::proxy {

void OptionalCopies::Add(const KrTensor* original, const KrTensor* copy, Condition is_needed) {
  const std::lock_guard lock(mutex_);
  copies_.push_back(
      {WeakRef(original->storage), WeakRef(copy->storage), Value::Copy(is_needed.AsValue())});
  by_storage_[original->storage].push_back(copies_.size() - 1);
  by_storage_[copy->storage].push_back(copies_.size() - 1);
}

void OptionalCopies::Settle(Copy& copy) {
  if (copy.is_needed->tag == KR_NONE) return;
  Require(Condition(*copy.is_needed));
  copy.is_needed = {};
}

bool OptionalCopies::Involves(const KrStorage* storage) {
  const std::lock_guard lock(mutex_);
  return by_storage_.contains(storage);
}

void OptionalCopies::Expose(const KrStorage* storage) {
  const std::lock_guard lock(mutex_);
  const auto found = by_storage_.find(storage);
  if (found == by_storage_.end()) return;
  for (const size_t index : found->second) Settle(copies_[index]);
  found->second.clear();
}

void OptionalCopies::KeepApart(std::span<const KrStorage* const> visible) {
  const std::lock_guard lock(mutex_);
  if (copies_.empty()) return;
  HashSet<const KrStorage*> is_visible;
  for (const KrStorage* storage : visible) is_visible.insert(storage);
  // Each copy's storage stands for the one that it would be if no optional copy were made.
  HashMap<const KrStorage*, const KrStorage*> roots;
  HashSet<const KrStorage*> taken;
  for (Copy& copy : copies_) {
    if (copy.is_needed->tag == KR_NONE) continue;
    const auto found = roots.find(copy.from.address());
    const KrStorage* root = found != roots.end() ? found->second : copy.from.address();
    if (is_visible.contains(copy.to.address()) &&
        (is_visible.contains(root) || !taken.insert(root).second)) {
      Settle(copy);
    } else {
      roots[copy.to.address()] = root;
    }
  }
}

}  // namespace keyrail::proxy
