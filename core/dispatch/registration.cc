#include "core/dispatch/registration.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <ranges>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "core/dispatch/reclaim.h"

namespace keyrail::core {
namespace {

std::mutex registry_mutex;
constinit thread_local int lock_depth __attribute__((tls_model("initial-exec"))) = 0;
std::atomic<uint64_t> version = 1;

struct Ledger {
  struct Entry {
    Undo undo;
    Lookups lookups;
  };

  std::map<KrRegistration, Entry> undos;
  KrRegistration last = 0;
  KrPlugin* registering = nullptr;
};

Ledger& TheLedger() {
  static absl::NoDestructor<Ledger> ledger;
  return *ledger;
}

}  // namespace

RegistryLock::RegistryLock() { LockRegistryForFork(); }

RegistryLock::~RegistryLock() {
  UnlockRegistryAfterFork();
  if (lock_depth == 0 && anything_retired) Reclaim();
}

void LockRegistryForFork() {
  if (lock_depth++ == 0) registry_mutex.lock();
}

void UnlockRegistryAfterFork() {
  if (--lock_depth == 0) registry_mutex.unlock();
}

KrRegistration Register(KrPlugin* plugin, absl::FunctionRef<Undo()> apply, Lookups lookups) {
  const RegistryLock lock;
  Ledger& ledger = TheLedger();
  if (plugin != nullptr && plugin != ledger.registering) {
    Fail(KR_ERROR_PLUGIN, "a KrPlugin is only valid during keyrail_plugin_init; pass NULL");
  }
  plugin = ledger.registering;
  try {
    if (plugin != nullptr && plugin->name == nullptr) {
      Fail(KR_ERROR_PLUGIN, "it registered before it called kr_plugin_begin");
    }
    const KrRegistration registration = ++ledger.last;
    if (plugin != nullptr) plugin->registrations.push_back(registration);
    // Its place is made first, since nothing may fail once it has been applied.
    auto entry = ledger.undos.extract(ledger.undos.try_emplace(registration).first);
    entry.mapped() = {apply(), lookups};
    if (lookups == Lookups::kMayChange) ++version;
    ledger.undos.insert(std::move(entry));
    return registration;
  } catch (const std::exception& error) {
    if (plugin != nullptr && !plugin->failure) plugin->failure.emplace() += error.what();
    throw;
  }
}

void Unregister(KrRegistration registration) {
  const RegistryLock lock;
  if (auto entry = TheLedger().undos.extract(registration)) {
    entry.mapped().undo();
    if (entry.mapped().lookups == Lookups::kMayChange) ++version;
  }
}

uint64_t RegistryVersion() { return version; }

void UndoAll(const KrPlugin& plugin) {
  std::ranges::for_each(plugin.registrations | std::views::reverse, Unregister);
}

void RegisterAllOrNothing(KrPlugin& plugin, absl::FunctionRef<void()> init) {
  const RegistryLock lock;
  KrPlugin* const outer = std::exchange(TheLedger().registering, &plugin);
  const absl::Cleanup restore = [outer] { TheLedger().registering = outer; };
  absl::Cleanup roll_back = [&plugin] { UndoAll(plugin); };
  init();
  if (plugin.failure) Fail(KR_ERROR_PLUGIN, *plugin.failure);
  if (plugin.name == nullptr) Fail(KR_ERROR_PLUGIN, "it never called kr_plugin_begin");
  std::move(roll_back).Cancel();
}

const char* RegisteringPlugin() {
  return TheLedger().registering != nullptr ? TheLedger().registering->name : nullptr;
}

uint64_t RegisteringVersion() {
  return TheLedger().registering != nullptr ? TheLedger().registering->abi_version : 1;
}

bool IsLowerCaseName(std::string_view name) {
  return !name.empty() && absl::ascii_islower(name[0]) && std::ranges::all_of(name, [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '_';
  });
}

}  // namespace keyrail::core
