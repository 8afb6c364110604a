// Abseil's flat hash tables, made to survive a failed allocation. An exception leaves Abseil's own
// corrupt, so these never let it grow a table, or construct anything that can throw.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace keyrail {
namespace internal {

template <typename Table>
class SafelyGrown {
 public:
  using iterator = typename Table::iterator;

  SafelyGrown() = default;
  SafelyGrown(SafelyGrown&& other) noexcept
      : table_(std::move(other.table_)), room_(std::exchange(other.room_, 0)) {}
  SafelyGrown& operator=(SafelyGrown other) noexcept {
    table_.swap(other.table_);
    std::swap(room_, other.room_);
    return *this;
  }

  auto begin() { return table_.begin(); }
  auto begin() const { return table_.begin(); }
  auto end() { return table_.end(); }
  auto end() const { return table_.end(); }
  bool empty() const { return table_.empty(); }
  size_t size() const { return table_.size(); }
  auto find(const auto& key) { return table_.find(key); }
  auto find(const auto& key) const { return table_.find(key); }
  bool contains(const auto& key) const { return table_.contains(key); }

  // These take a key or an iterator.
  void erase(const auto& which) { table_.erase(which); }
  auto extract(const auto& which) { return table_.extract(which); }
  void erase_if(const auto& is_unwanted) { absl::erase_if(table_, is_unwanted); }
  void clear() {
    table_.clear();
    room_ = 0;
  }

 protected:
  // `insert` adds at most one item, and does not throw.
  std::pair<iterator, bool> WithRoom(const auto& key, const auto& insert) {
    if (room_ == 0) [[unlikely]] {
      if (const iterator found = table_.find(key); found != table_.end()) return {found, false};
      Grow();
    }
    const std::pair<iterator, bool> result = insert();
    room_ -= result.second ? 1 : 0;
    return result;
  }

  Table table_;

 private:
  [[gnu::noinline]] void Grow() {
    Table grown(std::max<size_t>(2 * size() + 2, 15));
    grown.merge(table_);
    table_.swap(grown);
    room_ = table_.capacity() / 4 * 3 - size();
  }

  size_t room_ = 0;  // Erasing adds none, since it may leave a slot that cannot be reused.
};

}  // namespace internal

template <typename Key, typename Mapped>
class HashMap : public internal::SafelyGrown<absl::flat_hash_map<Key, Mapped>> {
 public:
  template <typename... Args>
  auto try_emplace(Key key, Args&&... args) {
    if constexpr (std::is_nothrow_constructible_v<Mapped, Args...>) {
      return Insert(key, std::forward<Args>(args)...);
    } else {
      const auto found = this->find(key);
      if (found != this->end()) return std::pair(found, false);
      auto mapped = Mapped(std::forward<Args>(args)...);
      return Insert(key, std::move(mapped));
    }
  }

  Mapped& operator[](Key key) { return try_emplace(std::move(key)).first->second; }
  Mapped& at(const auto& key) { return this->table_.at(key); }
  const Mapped& at(const auto& key) const { return this->table_.at(key); }

 private:
  template <typename... Args>
  auto Insert(Key& key, Args&&... args) {
    return this->WithRoom(
        key, [&] { return this->table_.try_emplace(std::move(key), std::forward<Args>(args)...); });
  }
};

template <typename Key>
class HashSet : public internal::SafelyGrown<absl::flat_hash_set<Key>> {
 public:
  auto insert(Key key) {
    return this->WithRoom(key, [&] { return this->table_.insert(std::move(key)); });
  }
};

}  // namespace keyrail
