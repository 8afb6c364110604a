// Stands between the host and the parts that a device has compiled, as conformance/watcher.h does
// for its kernels.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "conformance/watcher.h"
#include "keyrail/watch.h"

namespace keyrail::conformance {

// Watches the device's parts in one run of a graph, while it lives.
class PartWatcher {
 public:
  // The parts after the first `allowed` decline, so their nodes run one by one. `graph` is what
  // people call the graph.
  PartWatcher(const KrDevice* device, std::string graph, size_t allowed, Position& position);
  PartWatcher(const PartWatcher&) = delete;
  PartWatcher& operator=(const PartWatcher&) = delete;
  ~PartWatcher() { api->unregister(registration_); }

  // "the part 'fused' of the plain graph: v2 = add(v0: float32[3], 1.0); ...", for each that ran.
  const std::vector<std::string>& ran() const { return ran_; }
  const std::set<const KrOp*>& operators() const { return operators_; }
  std::string FindOverrun() const { return guards_.FindOverrun(); }

 private:
  void Run(const KrActivity& activity);

  const KrDevice* const device_;
  const std::string graph_;
  const size_t allowed_;
  Position& position_;
  const std::set<std::string> no_kernels_;
  Watcher guards_;
  KrRegistration registration_ = 0;
  std::vector<std::string> ran_;
  std::set<const KrOp*> operators_;
};

}  // namespace keyrail::conformance
