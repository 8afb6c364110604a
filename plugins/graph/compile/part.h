// Nodes that a device has taken over, and what a run has to do around them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "keyrail/compile.h"
#include "plugins/graph/compile/homes.h"
#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

struct Surroundings;

struct Part {
  // A tensor that goes in or comes out, as the device was shown it.
  struct Port {
    bool is_kept() const { return kept_base != kNobody; }

    ValueId id;
    KrLayout layout;
    const KrDevice* device;
    ValueId donor = kNobody;  // Of a result: an input that dies here, and whose memory would do.
    ValueId kept_base = kNobody;  // Set if its storage holds a form of the device's own.
    int64_t kept_bytes = 0;       // Of such a result: the size of that storage.
  };

  // Makes the results in `slots`. False, with nothing changed, if the inputs are not as they were
  // shown or the device declines.
  bool Run(std::span<Tensor> slots, Homes& homes, const Surroundings& surroundings) const;

  const KrDevice* device = nullptr;
  bool is_asynchronous = false;
  bool in_place = false;
  std::string name;
  KrError* (*run)(const KrPartCall* call) = nullptr;
  void* data = nullptr;
  std::shared_ptr<void> owner;  // Destroys `data`.

  std::vector<int32_t> nodes;
  std::vector<Port> inputs;
  std::vector<Port> results;
  // Its views that are needed later and its writes, which leave the host some bookkeeping.
  std::vector<int32_t> aliasing_nodes;
  bool writes = false;
  bool uses_kept = false;  // Whether one of its ports is kept.
  int64_t elements = 0;    // In the results of all its nodes, up to a limit.
};

}  // namespace keyrail::graph
