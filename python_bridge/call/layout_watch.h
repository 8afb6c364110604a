// Python code that runs in the middle of a call, or another thread meanwhile, can change the layout
// of the call's arguments. The C++ around it has checked the old one, so the call must not go on.
#pragma once

#include <span>

#include "python_bridge/values/objects.h"

namespace keyrail::python {

// It needs the GIL.
class LayoutWatch {
 public:
  LayoutWatch(const KrOp* op, std::span<const KrValue> args)
      : op_(op), args_(args), before_(TakeFingerprints()) {}

  void CheckAll() const;
  // Where the Python code has taken over the call, and so may resize what the call writes to.
  void CheckUnwritten() const;

 private:
  struct Fingerprints {
    uint64_t written = 0;
    uint64_t unwritten = 0;

    bool operator==(const Fingerprints&) const = default;
  };

  Fingerprints TakeFingerprints() const;

  const KrOp* op_;
  std::span<const KrValue> args_;
  Fingerprints before_;
};

}  // namespace keyrail::python
