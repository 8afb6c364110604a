#include "plugins/codegen/runtime/faults.h"

#include <algorithm>
#include <map>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "keyrail/sdk/object.h"

namespace keyrail::codegen {
namespace {

// A stream with this many unread checks waits for them before it takes another.
constexpr uint64_t kSlots = 4096;

struct Slot {
  uint64_t ticket;
  int64_t value;
};

// No log may die while this is held, since it would call the driver.
constinit std::mutex logs_mutex;

auto& Logs() {
  static absl::NoDestructor<std::map<std::pair<const KrDevice*, void*>, std::shared_ptr<FaultLog>>>
      logs;
  return *logs;
}

}  // namespace

void RunChecked(const KrDevice* device, void* stream, const Describe& describe,
                CheckedLaunch launch) {
  const Backend& backend = BackendOf(device);
  if (backend.is_async()) return FaultLog::Of(device, stream)->Run(describe, launch);
  Slot slot = {};
  Storage block;
  Check(api->storage_new(device, sizeof(slot), 0, block.Out()));
  const KrLocation on_host = {nullptr, &slot, 0};
  const KrLocation on_device = {device, block->data, 0};
  Check(backend.driver.copy(&on_device, &on_host, sizeof(slot), nullptr));
  launch(block->data, 0, 1);
  Check(backend.driver.copy(&on_host, &on_device, sizeof(slot), nullptr));
  if (slot.ticket == 0) return;
  const Failure failure = describe(slot.value);
  Fail(failure.code, failure.message);
}

std::shared_ptr<FaultLog> FaultLog::Of(const KrDevice* device, void* stream) {
  const std::lock_guard lock(logs_mutex);
  std::shared_ptr<FaultLog>& log = Logs()[{device, stream}];
  if (log == nullptr) log = std::make_shared<FaultLog>(device, stream);
  return log;
}

Horizon FaultLog::HorizonOf(const KrDevice* device, void* stream) {
  Horizon settled;
  const std::lock_guard lock(logs_mutex);
  const auto found = Logs().find({device, stream});
  if (found == Logs().end() || found->second == nullptr) return {};
  FaultLog& log = *found->second;
  Horizon horizon;
  for (const auto& [other, ticket] : log.inherited_) {
    (other->reported_ < ticket ? horizon : settled).emplace_back(other, ticket);
  }
  log.inherited_ = horizon;
  if (log.reported_ < log.issued_) horizon.emplace_back(found->second, log.issued_);
  return horizon;
}

void FaultLog::Inherit(const KrDevice* device, void* stream, const Horizon& horizon) {
  if (horizon.empty()) return;
  const std::shared_ptr<FaultLog> log = Of(device, stream);
  const std::lock_guard lock(logs_mutex);
  for (const auto& [other, ticket] : horizon) {
    const auto known = std::ranges::find(log->inherited_, other, &Horizon::value_type::first);
    if (known != log->inherited_.end()) {
      known->second = std::max(known->second, ticket);
    } else if (other != log) {
      log->inherited_.emplace_back(other, ticket);
    }
  }
}

void FaultLog::Close(const KrDevice* device, void* stream) {
  std::shared_ptr<FaultLog> log;
  Horizon inherited;  // Logs that inherit from each other would never die.
  {
    const std::lock_guard lock(logs_mutex);
    if (auto entry = Logs().extract({device, stream})) log = std::move(entry.mapped());
    if (log == nullptr) return;
    inherited.swap(log->inherited_);
  }
  const std::lock_guard lock(log->mutex_);
  if (!log->unread_.empty()) log->last_event_ = log->RecordEvent();
}

void FaultLog::Report(const Horizon& horizon) {
  std::optional<Failure> first;
  const KrDevice* device = nullptr;
  for (const auto& [log, ticket] : horizon) {
    const std::lock_guard lock(log->mutex_);
    log->Collect(ticket);
    log->reported_ = std::max<uint64_t>(log->reported_, ticket);
    if (!log->failure_ || log->failure_->first > ticket) continue;
    if (!first) std::tie(first, device) = std::pair(std::move(log->failure_->second), log->device_);
    log->failure_.reset();
  }
  if (first) Fail(first->code, "an earlier kernel on ", device->label, " failed: ", first->message);
}

FaultLog::~FaultLog() {
  if (slots_ == nullptr) return;
  // If it cannot be known that the kernels are done with the slots, those are given up.
  api->error_free(Protect([&] {
    if (last_event_) AwaitAndDestroy(*last_event_);
    if (last_event_ || unread_.empty())
      backend_.driver.free(device_, slots_, kSlots * sizeof(Slot));
  }));
  backend_.driver.stream_destroy(device_, reading_stream_);
}

void FaultLog::Run(const Describe& describe, CheckedLaunch launch) {
  const std::lock_guard lock(mutex_);
  if (slots_ == nullptr) AllocateSlots();
  if (unread_.size() == kSlots) {
    api->yield();
    AwaitAndDestroy(RecordEvent());
    Collect(issued_);
  }
  unread_.push_back(describe);
  absl::Cleanup withdraw = [&] { unread_.pop_back(); };
  launch(slots_, static_cast<int64_t>(issued_ % kSlots * sizeof(Slot)),
         static_cast<int64_t>(issued_ + 1));
  std::move(withdraw).Cancel();
  ++issued_;
}

void FaultLog::AllocateSlots() {
  const KrDeviceDef& driver = backend_.driver;
  std::vector<Slot> zeros(kSlots);
  const uint64_t nbytes = kSlots * sizeof(Slot);
  void* block = nullptr;
  if (KrError* error = driver.allocate(device_, nbytes, &block)) {
    api->error_free(error);
    Check(api->memory_empty_cache(device_));
    Check(driver.allocate(device_, nbytes, &block));
  }
  absl::Cleanup undo = [&] { driver.free(device_, block, nbytes); };
  Check(driver.stream_create(device_, &reading_stream_));
  const KrLocation to = {device_, block, 0};
  const KrLocation from = {nullptr, zeros.data(), 0};
  if (KrError* error = driver.copy(&to, &from, nbytes, stream_)) {
    driver.stream_destroy(device_, reading_stream_);
    Throw(error);
  }
  std::move(undo).Cancel();
  slots_ = block;
}

void FaultLog::Collect(uint64_t until) {
  while (read_ < until) {
    std::vector<Slot> slots(std::min(until - read_, kSlots - read_ % kSlots));
    const KrLocation to = {nullptr, slots.data(), 0};
    const KrLocation from = {device_, slots_, read_ % kSlots * sizeof(Slot)};
    Check(backend_.driver.copy(&to, &from, slots.size() * sizeof(Slot), reading_stream_));
    for (const Slot& slot : slots) {
      if (slot.ticket == read_ + 1 && !failure_) {
        failure_.emplace(slot.ticket, unread_.front()(slot.value));
      }
      unread_.pop_front();
      ++read_;
    }
  }
}

void* FaultLog::RecordEvent() const {
  void* event = nullptr;
  Check(backend_.driver.event_record(device_, stream_, &event));
  return event;
}

void FaultLog::AwaitAndDestroy(void* event) const {
  const absl::Cleanup destroy = [&] { backend_.driver.event_destroy(device_, event); };
  Check(backend_.driver.event_synchronize(device_, event));
}

}  // namespace keyrail::codegen
