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
  // Takes the nodes of the group that CanRun has just accepted.
  virtual void Emit(const Group& group) = 0;

  // Whether a launch costs so much that even the smallest operations are worth a part, as is a join
  // that stands alone. Otherwise fusing them would save less than it costs to compile them.
  virtual bool SavesLaunches() const { return false; }
  // Whether its kernel has KR_PART_IN_PLACE, for that same group, if the group allows it.
  virtual bool RunsInPlace(const Group& /*group*/) { return true; }
};

// Leaves alone the nodes that are not free, and never raises the graph's peak of memory.
void Fuse(GraphView graph, const KrDevice* device, Emitter& emitter);

}  // namespace keyrail::fusion
