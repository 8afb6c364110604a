#include "core/watch/watchers.h"

#include <memory>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "core/base/error.h"
#include "core/base/sized_struct.h"
#include "core/device/device.h"
#include "core/dispatch/registry.h"

namespace keyrail::core {

// A link of a list that changes under the registry's lock, and is read inside a ReadScope.
struct Watcher : KrWatcherDef, Retirable {
  explicit Watcher(const KrWatcherDef& def) : KrWatcherDef(def) {}
  ~Watcher() override {
    if (destroy != nullptr) destroy(data);
  }

  bool IsInnermost() const { return (flags & KR_WATCHER_INNERMOST) != 0; }

  std::atomic<Watcher*> inner = nullptr;
};

namespace {

constinit thread_local bool is_in_watcher __attribute__((tls_model("initial-exec"))) = false;

auto SetInWatcher(bool now) {
  return absl::Cleanup([before = std::exchange(is_in_watcher, now)] { is_in_watcher = before; });
}

// What one watcher is handed. Performing it goes on to the next.
class Turn : KrActivity {
 public:
  static KrError* Take(const Watcher* watcher, const KrActivity& activity,
                       const KrActivity* original) {
    const auto restore = SetInWatcher(watcher != nullptr);
    if (watcher == nullptr) return original->perform(original);
    const Turn turn(watcher, activity, original);
    KrError* error = watcher->watch(watcher->data, &turn);
    if (error != nullptr || turn.succeeded_) return error;
    return NewError(KR_ERROR_PLUGIN, "a watcher gave no error for work that was not done", nullptr);
  }

 private:
  Turn(const Watcher* watcher, const KrActivity& activity, const KrActivity* original)
      : KrActivity(activity), watcher_(watcher), original_(original) {
    perform = Perform;
    data = nullptr;
  }

  static KrError* Perform(const KrActivity* self) {
    const auto& turn = *static_cast<const Turn*>(self);
    if (std::exchange(turn.performed_, true)) {
      return NewError(KR_ERROR_PLUGIN, "a watcher performed an activity twice", nullptr);
    }
    KrError* error = Take(turn.watcher_->inner.load(), turn, turn.original_);
    turn.succeeded_ = error == nullptr;
    return error;
  }

  const Watcher* watcher_;
  const KrActivity* original_;
  mutable bool performed_ = false;
  mutable bool succeeded_ = false;
};

// The first link that leads to a watcher for which `stops` holds, or else the last.
template <typename Stops>
std::atomic<Watcher*>& FindLink(const Stops& stops) {
  std::atomic<Watcher*>* link = &outermost_watcher;
  while (link->load() != nullptr && !stops(link->load())) link = &link->load()->inner;
  return *link;
}

void Remove(Watcher* watcher) {
  FindLink([&](const Watcher* other) { return other == watcher; }) = watcher->inner.load();
  Retire(std::unique_ptr<const Watcher>(watcher));
  if (!HasWatchers()) InvalidateAllTables();
}

}  // namespace

bool IsWatched() { return HasWatchers() && !is_in_watcher; }

KrRegistration AddWatcher(KrPlugin* plugin, const KrWatcherDef* given) {
  // One that is refused is destroyed outside the lock.
  std::unique_ptr<Watcher> watcher;
  absl::Cleanup not_copied = [given] {
    const bool can_say = given != nullptr && given->size >= sizeof(KrWatcherDef);
    if (can_say && given->destroy != nullptr) given->destroy(given->data);
  };
  const auto add = [&]() -> Undo {
    watcher = std::make_unique<Watcher>(CopySized(given, "KrWatcherDef"));
    std::move(not_copied).Cancel();
    if (watcher->watch == nullptr) Fail(KR_ERROR_PLUGIN, "a watcher needs the function `watch`");
    Undo undo = [added = watcher.get()] { Remove(added); };
    if (!HasWatchers()) InvalidateAllTables();
    std::atomic<Watcher*>& link = FindLink(
        [&](const Watcher* other) { return other->IsInnermost() && !watcher->IsInnermost(); });
    watcher->inner = link.load();
    link = watcher.release();
    return undo;
  };
  return Register(plugin, add, Lookups::kStayValid);
}

KrError* RunActivity(const KrActivity* given) {
  return Protect([&] {
    const KrActivity activity = CopySized(given, "KrActivity");
    if (activity.perform == nullptr || activity.name == nullptr || activity.device == nullptr) {
      Fail(KR_ERROR_PLUGIN, "an activity needs `name`, `device` and `perform`");
    }
    if (!IsWatched()) return Check(given->perform(given));
    // A kernel's own calls have to stay at the depth at which the dispatcher expects them.
    std::optional<ReadScope> scope;
    if (ThreadState& thread = ThisThread(); thread.call_depth == 0) scope.emplace(thread);
    Check(Turn::Take(outermost_watcher.load(), activity, given));
  });
}

void RunWatched(KrActivity activity, absl::FunctionRef<void()> body) {
  // The work may change the current stream, and so drop this one.
  const Stream kept = Stream::Share(activity.stream);
  activity.size = sizeof(activity);
  activity.data = &body;
  activity.perform = [](const KrActivity* self) {
    return Protect(*static_cast<absl::FunctionRef<void()>*>(self->data));
  };
  Check(RunActivity(&activity));
}

KrStream* StreamToShow(const KrDevice* device) {
  return Impl(device).kind->is_async() ? CurrentStream(device) : nullptr;
}

}  // namespace keyrail::core
