// What other plugins ask of fake mode, and the hook through which it asks them. A tensor's *twin*
// is the fake that operators see in its place.
#pragma once

#include "libs/contracts/contract.h"
#include "libs/contracts/keys.h"

namespace keyrail::contracts {

inline constinit const Contract<Object(bool)> kNewFakeMode(
    "fake::new_mode", {"isolated=False"},
    "An instance to push on the keys fake_twins and fake. An isolated one treats other modes' "
    "fakes as real.");

inline constinit const Contract<Tensor(KrObject*, KrTensor*)> kTwin(
    "fake::twin", {"mode", "x"}, "The fake that operators see in place of x.");

inline constinit const Contract<std::optional<Tensor>(KrObject*, KrTensor*)> kOriginal(
    "fake::original", {"mode", "twin"},
    "The tensor that an isolated mode replaced by this twin, if any.");

inline constinit const Contract<void(KrObject*, KrTensor*)> kAdoptFake(
    "fake::adopt", {"mode", "x"},
    "Makes x one of the mode's fakes, if it has no data. For a mode between the two keys that "
    "makes results itself, which a mode above it may keep.");

inline constinit const Contract<Value(KrObject*, int64_t)> kSymbolGuards(
    "fake::guards", {"mode", "start=0"},
    "The conditions on the mode's symbols that have been assumed, in order.");

// Copies a mode's own state from `original`, which has the mode's key, to `fake`. If `fake` is its
// twin, `mode` is the fake mode, and the hook runs again at each use of `original`.
using FakeHook = Contract<void(KrTensor* fake, KrTensor* original, std::optional<KrObject*> mode)>;

// A key's hook is the attribute of `fake::twin` that has the key's name.
template <FakeHook::Function* kFunction>
void ProvideFakeHook(const Registrar& registrar, const keys::Key& key, const char* name,
                     const char* doc) {
  const FakeHook hook(name, {"fake", "original", "mode=None"}, doc);
  hook.Provide<kFunction>(registrar);
  registrar.Attribute(kTwin.op()->name, key.get()->name, kr_op(hook.op()));
}

}  // namespace keyrail::contracts
