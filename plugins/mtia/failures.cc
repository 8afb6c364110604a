#include "plugins/mtia/failures.h"

#include "keyrail/sdk/error.h"

namespace keyrail::mtia {

void Failures::Add(uint64_t position, KrErrorCode code, std::string message) {
  Keep({position, std::make_shared<Failure>(code, std::move(message))});
}

void Failures::AddUndescribed(uint64_t position) {
  const std::lock_guard lock(mutex_);
  first_undescribed_ = std::min(first_undescribed_, position);
  last_undescribed_ = position;
}

void Failures::Inherit(uint64_t position, Failures& other, uint64_t until) {
  const std::vector<Entry> entries = [&] {
    const std::lock_guard lock(other.mutex_);
    if (other.first_undescribed_ <= until) throw std::bad_alloc();
    return other.entries_;
  }();
  for (const Entry& entry : entries) {
    if (entry.position <= until) Keep({position, entry.failure});
  }
}

void Failures::Report(uint64_t until) {
  std::shared_ptr<Failure> first;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) {
      if (entry.position > until) return false;
      if (!entry.failure->reported.exchange(true) && first == nullptr) first = entry.failure;
      return true;
    });
    if (entries_.empty()) entries_.shrink_to_fit();
    if (first_undescribed_ <= until) {
      first_undescribed_ = last_undescribed_ > until ? until + 1 : kNone;
      if (first == nullptr) throw std::bad_alloc();
    }
  }
  if (first != nullptr) Fail(first->code, first->message);
}

void Failures::Keep(Entry entry) {
  // A program that fails on and on and never waits keeps its earliest failures and its latest.
  constexpr size_t kMostKept = 64;
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const Entry& old) { return old.failure->reported.load(); });
  if (entries_.size() == kMostKept) entries_.pop_back();
  entries_.push_back(std::move(entry));
}

}  // namespace keyrail::mtia
