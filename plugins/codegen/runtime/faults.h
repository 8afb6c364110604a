// Errors that only a kernel can find, such as an index out of range. Each launch that checks values
// gets a slot in the device's memory, which the host reads once it has waited for that launch.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "keyrail/sdk/error.h"
#include "plugins/codegen/runtime/backend.h"

namespace keyrail::codegen {

struct Failure {
  KrErrorCode code;
  std::string message;
};

// Says what went wrong, given the value that the kernel reported.
using Describe = std::function<Failure(int64_t value)>;

// Launches a kernel that reports to the slot `offset` bytes into `block`, under that ticket.
using CheckedLaunch = absl::FunctionRef<void(void* block, int64_t offset, int64_t ticket)>;

// A synchronous device throws any failure at once, and any other at a later wait.
void RunChecked(const KrDevice* device, void* stream, const Describe& describe,
                CheckedLaunch launch);

class FaultLog;

// The launches that a wait covers: for each stream's log, the last ticket.
using Horizon = std::vector<std::pair<std::shared_ptr<FaultLog>, uint64_t>>;

// The checks on one stream of an asynchronous device.
class FaultLog {
 public:
  // Makes one if the stream has none.
  static std::shared_ptr<FaultLog> Of(const KrDevice* device, void* stream);
  // What a wait for all of the stream's work so far would cover.
  static Horizon HorizonOf(const KrDevice* device, void* stream);
  // Later waits for the stream cover `horizon` too.
  static void Inherit(const KrDevice* device, void* stream, const Horizon& horizon);
  // Call it before the stream is destroyed.
  static void Close(const KrDevice* device, void* stream);
  // Call it after the wait. It throws the first failure, once. The others, which may follow from
  // that one, lapse.
  static void Report(const Horizon& horizon);

  FaultLog(const KrDevice* device, void* stream)
      : device_(device), backend_(BackendOf(device)), stream_(stream) {}
  ~FaultLog();

  void Run(const Describe& describe, CheckedLaunch launch);

 private:
  void AllocateSlots();
  // Reads the slots of launches that are done, and keeps their first failure.
  void Collect(uint64_t until);
  void* RecordEvent() const;
  void AwaitAndDestroy(void* event) const;

  const KrDevice* device_;
  const Backend& backend_;
  void* stream_;
  Horizon inherited_;  // Under the lock of the table of logs.

  std::mutex mutex_;  // Held during a launch, so that tickets are in the stream's order.
  void* slots_ = nullptr;
  void* reading_stream_ = nullptr;  // So that reading waits for no later work.
  std::optional<void*> last_event_;
  std::deque<Describe> unread_;
  uint64_t read_ = 0;  // The tickets up to this one.
  std::optional<std::pair<uint64_t, Failure>> failure_;
  std::atomic<uint64_t> issued_ = 0;
  std::atomic<uint64_t> reported_ = 0;
};

}  // namespace keyrail::codegen
