// Failures of queued work, kept until a wait reports them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "keyrail/keyrail.h"

namespace keyrail::mtia {

// A failure may be in several of these, and is still reported only once.
class Failures {
 public:
  // `position` is that of the failed command in its queue.
  void Add(uint64_t position, KrErrorCode code, std::string message);
  // For a failure that there is no memory to describe. It is reported as a lack of memory.
  void AddUndescribed(uint64_t position);
  // Takes on, as having happened at `position`, what `other` has had up to `until`.
  void Inherit(uint64_t position, Failures& other, uint64_t until);
  // Throws the first one up to `until`. The others up to there, which may follow from it, lapse.
  void Report(uint64_t until);

 private:
  struct Failure {
    KrErrorCode code;
    std::string message;
    std::atomic<bool> reported = false;
  };
  struct Entry {
    uint64_t position;
    std::shared_ptr<Failure> failure;
  };

  static constexpr uint64_t kNone = UINT64_MAX;

  void Keep(Entry entry);

  std::mutex mutex_;
  std::vector<Entry> entries_;
  uint64_t first_undescribed_ = kNone;
  uint64_t last_undescribed_ = 0;
};

}  // namespace keyrail::mtia
