// The keys of the built-in modes, for a plugin that has to know whether another's mode is on.
//
//   if (KrObject* trace = keys::kProxy.top()) ...
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::keys {

// Looked up on first use. If its plugin is not loaded, it has no bit and no instance.
class Key {
 public:
  constexpr explicit Key(const char* name) : name_(name) {}

  const KrKey* get() const {
    const KrKey* key = key_.load(std::memory_order_acquire);
    if (key == nullptr) [[unlikely]] {
      key = GetKey(name_);
      key_.store(key, std::memory_order_release);
    }
    return key;
  }
  uint64_t mask() const { return get()->mask; }
  // This thread's innermost instance, borrowed, or null.
  KrObject* top() const { return api->mode_top(get()); }

 private:
  const char* name_;
  mutable std::atomic<const KrKey*> key_ = nullptr;
};

// Outermost first.
inline constinit const Key kAutogradCaptures("autograd_captures");
inline constinit const Key kFakeTwins("fake_twins");
inline constinit const Key kAutocast("autocast");
inline constinit const Key kAutogradViews("autograd_views");
inline constinit const Key kAutograd("autograd");
inline constinit const Key kPythonSubclasses("python_subclasses");
inline constinit const Key kDecompose("decompose");
inline constinit const Key kFunctional("functional");
inline constinit const Key kProxy("proxy");
inline constinit const Key kEstimate("estimate");
inline constinit const Key kFake("fake");

}  // namespace keyrail::keys
