// The watchers of the process, and how an activity passes through them.
//
//   WatchCopy(device, stream, to->device, from->device, nbytes, [&] { Check(def.copy(...)); });
#pragma once

#include <atomic>

#include "absl/functional/function_ref.h"
#include "keyrail/watch.h"

namespace keyrail::core {

struct Watcher;
inline std::atomic<Watcher*> outermost_watcher = nullptr;

inline bool HasWatchers() { return outermost_watcher.load(std::memory_order_relaxed) != nullptr; }
// False, too, during a watcher's own work.
bool IsWatched();

KrRegistration AddWatcher(KrPlugin* plugin, const KrWatcherDef* def);

KrError* RunActivity(const KrActivity* given);
// For the host's own activities. It fills in `size`, `perform` and `data`.
void RunWatched(KrActivity activity, absl::FunctionRef<void()> body);

// The current stream, or null if the device is synchronous.
KrStream* StreamToShow(const KrDevice* device);

// Runs `body` as the KrActivity that `describe()` gives. With no watcher that costs one load.
template <typename Describe, typename Body>
void Watch(const Describe& describe, const Body& body) {
  if (HasWatchers()) [[unlikely]] {
    return RunWatched(describe(), body);
  }
  body();
}

// `device` makes the copy, on `stream` unless that is null.
template <typename Body>
void WatchCopy(const KrDevice* device, KrStream* stream, const KrDevice* to, const KrDevice* from,
               uint64_t nbytes, const Body& body) {
  const auto describe = [&] {
    return KrActivity{.kind = KR_ACTIVITY_COPY,
                      .name = "copy",
                      .device = device,
                      .stream = stream,
                      .to = to,
                      .from = from,
                      .nbytes = nbytes};
  };
  Watch(describe, body);
}

// `stream` waits, or this thread if that is null.
template <typename Body>
void WatchWait(const char* name, const KrDevice* device, KrStream* stream, const Body& body) {
  const auto describe = [&] {
    return KrActivity{.kind = KR_ACTIVITY_WAIT, .name = name, .device = device, .stream = stream};
  };
  Watch(describe, body);
}

}  // namespace keyrail::core
