// The compiled plans of one graph, by the values of its variables.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "plugins/graph/ir/expression.h"

namespace keyrail::graph {

struct CompiledPlan;
struct Schedule;

// Whether this thread's runs use compiled plans. Gives the earlier setting.
bool AllowCompiling(bool allowed);
bool IsCompilingAllowed();

class PlanCache {
 public:
  explicit PlanCache(const Graph& graph);

  // Compiles on a miss, if that seems worth while or the caller insists. Null if the run should
  // follow the plain schedule.
  std::shared_ptr<const CompiledPlan> Find(const Graph& graph, const Schedule& plain,
                                           Bindings& bindings, bool insist = false) {
    const uint64_t version = api->registry_version();
    if (declined_at_.load(std::memory_order_relaxed) == version) return nullptr;
    return Search(graph, plain, bindings, version, insist);
  }

 private:
  struct Entry {
    std::vector<int64_t> key;
    std::shared_ptr<const CompiledPlan> plan;
  };

  std::shared_ptr<const CompiledPlan> Search(const Graph& graph, const Schedule& plain,
                                             Bindings& bindings, uint64_t version, bool insist);
  // These two need the lock.
  const Entry* Touch(std::span<const int64_t> key);
  bool IsWorthCompiling(std::span<const int64_t> key);

  std::vector<ExpressionId> variables_;  // Those that make the key.
  size_t capacity_;
  // With no variables: the version of the registry at which compiling gained nothing.
  std::atomic<uint64_t> declined_at_ = UINT64_MAX;

  // Nothing that a plugin wrote runs under it, since that may need an interpreter's lock.
  std::mutex mutex_;
  uint64_t version_ = 0;
  std::vector<Entry> entries_;  // The most recently used first.
  bool last_paid_ = true;
  std::vector<size_t> missed_;  // Hashes of the keys that were last turned away.
};

}  // namespace keyrail::graph
