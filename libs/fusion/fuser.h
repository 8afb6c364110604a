// Decides which nodes of a graph run together. A device says what it can do through an Emitter,
// and is handed the groups.
#pragma once

#include "libs/fusion/group.h"

namespace keyrail::fusion {

class Emitter {
 public:
  virtual ~Emitter() = default;

  // Whether the device can compute this inside a group. Views are not asked about.
  virtual bool Knows(const Operation& operation, const KrGraphNode& node) = 0;
  // Whether it can make a good kernel of a group whose operations it knows.
  virtual bool CanRun(const Group& group) = 0;
  // Takes the nodes of a group that it can run.
  virtual void Emit(const Group& group) = 0;
};

// Leaves alone the nodes that are not free, and never raises the graph's peak of memory.
void Fuse(GraphView graph, const KrDevice* device, Emitter& emitter);

}  // namespace keyrail::fusion
