// What a run can leave out, or do in place, when no mode is watching.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "plugins/graph/compile/cache.h"
#include "plugins/graph/ir/graph.h"
#include "plugins/graph/run/draws.h"

namespace keyrail::graph {

struct Part;

// How to run one node. Whether a shortcut applies may also depend on the layouts that a run meets,
// so the executor checks those, and otherwise runs the node in the general way.
struct Step {
  enum class Kind : uint8_t {
    kGeneral,
    kCall,        // Takes references and plain values, and gives one tensor.
    kView,        // Its layout is known, so its rule need not run again.
    kSkip,        // Such a view that nothing reads, or a node that a later step's part has.
    kCopy,        // Has nothing to do if both sides are the same elements.
    kWriteBack,   // The same, where the write has been made in place and counted already.
    kInPlace,     // A scatter or a pure form, whose base nothing will read again.
    kPart,        // The last of the nodes that a device runs as one.
    kRedirected,  // A call whose result has a home, so that its `out` form runs.
  };

  Kind kind = Kind::kGeneral;
  uint8_t base = 0;            // The index of the argument that is viewed, or overwritten.
  bool read_only = false;      // Of a view.
  bool needs_storage = false;  // In place: the result has to be all of a storage.
  // These repeat the node, since a run is quicker if it reads memory in order.
  int32_t num_args = 0;
  int32_t num_dying = 0;
  ValueId result = kNobody;
  const KrValue* args = nullptr;
  const KrOp* op = nullptr;  // In place: the view that a scatter writes to, or the form's origin.
  KrLayout layout = {};  // Of a view, with the offset from its base's; or of a redirected result.
  const Part* part = nullptr;
};

struct Schedule {
  std::vector<Step> steps;     // One for each node.
  std::vector<ValueId> dying;  // What is released after each step in turn.
};

struct Plan {
  explicit Plan(const Graph& graph);

  // False while a copy or a scatter that a step would leave out has been overridden.
  bool MaySkipCopies() const;

  Schedule plain;  // For any sizes, with no parts.
  mutable PlanCache compiled;
  std::vector<DrawCount> draws;

 private:
  std::vector<std::pair<const KrOp*, const KrDevice*>> skipped_;
  // The version of the registry at which none of those was overridden.
  mutable std::atomic<uint64_t> clear_at_ = UINT64_MAX;
};

// Works it out on first use, in time linear in the graph.
const Plan& PlanOf(const Graph& graph);

}  // namespace keyrail::graph
