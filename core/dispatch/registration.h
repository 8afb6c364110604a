// The registry's lock, and the bookkeeping that lets registrations be undone.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "keyrail/keyrail.h"

// One plugin's registrations, which stand or fall together.
struct KrPlugin {
  const char* name = nullptr;  // Immortal; null until `plugin_begin`.
  uint64_t abi_version = 0;
  std::optional<std::string> failure;
  std::vector<KrRegistration> registrations;
};

namespace keyrail::core {

// Guards operators, keys, devices and plugins. It is recursive, since the loader holds it while a
// plugin registers: that is how no other thread sees half a plugin.
class RegistryLock {
 public:
  RegistryLock();
  RegistryLock(const RegistryLock&) = delete;
  RegistryLock& operator=(const RegistryLock&) = delete;
  ~RegistryLock();
};

void LockRegistryForFork();
void UnlockRegistryAfterFork();

using Undo = std::function<void()>;

// Whether a registration may change the answer to a lookup, and so has to raise the version.
enum class Lookups : bool { kMayChange, kStayValid };

// Runs `apply` under the lock. It changes nothing if it throws, and returns how to undo it,
// which must not throw.
KrRegistration Register(KrPlugin* plugin, absl::FunctionRef<Undo()> apply,
                        Lookups lookups = Lookups::kMayChange);
void Unregister(KrRegistration registration);
uint64_t RegistryVersion();

void UndoAll(const KrPlugin& plugin);
// Runs a plugin's `init`, and undoes its registrations unless all went well.
void RegisterAllOrNothing(KrPlugin& plugin, absl::FunctionRef<void()> init);
// The plugin that is registering, or null. Needs the lock.
const char* RegisteringPlugin();
// Its ABI version. With no plugin that is 1, since anyone may be calling. Needs the lock.
uint64_t RegisteringVersion();

bool IsLowerCaseName(std::string_view name);

}  // namespace keyrail::core
