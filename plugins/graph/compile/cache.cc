#include "plugins/graph/compile/cache.h"

#include <algorithm>
#include <cstdlib>

#include "absl/container/inlined_vector.h"
#include "libs/per_thread/per_thread.h"
#include "plugins/graph/compile/compiled_plan.h"

namespace keyrail::graph {
namespace {

constexpr size_t kMostPlans = 32;
constexpr size_t kMostStepsKept = 1 << 21;  // So a huge graph keeps fewer plans.
// Parts that compute this much for each node of the graph repay compiling it in one run.
constexpr int64_t kPayingElementsPerNode = 4096;

struct ThreadSetting {
  bool is_allowed = true;
};

bool IsAllowedInProcess() {
  static const bool allowed = [] {
    const char* variable = std::getenv("KEYRAIL_COMPILE");
    const std::string_view text = variable != nullptr ? variable : "";
    if (!text.empty() && text != "0" && text != "1") {
      Fail(KR_ERROR_VALUE, "KEYRAIL_COMPILE must be 0 or 1, not '", text, "'");
    }
    return text != "0";
  }();
  return allowed;
}

bool Pays(const Graph& graph, const CompiledPlan* plan) {
  if (plan == nullptr) return false;
  int64_t missing = kPayingElementsPerNode * std::ssize(graph.nodes);
  for (const Part& part : plan->parts) missing = std::max<int64_t>(missing - part.elements, 0);
  return missing == 0;
}

}  // namespace

bool AllowCompiling(bool allowed) {
  return std::exchange(PerThread<ThreadSetting>().is_allowed, allowed);
}

bool IsCompilingAllowed() { return PerThread<ThreadSetting>().is_allowed && IsAllowedInProcess(); }

PlanCache::PlanCache(const Graph& graph)
    : capacity_(std::clamp<size_t>(kMostStepsKept / (graph.nodes.size() + 1), 2, kMostPlans)) {
  if (graph.expressions.empty()) return;
  // Where an input lies in its storage changes nothing that a device is shown.
  std::vector<bool> matters(graph.expressions.size());
  const auto note = [&](ExpressionId id) { matters[id] = true; };
  const auto note_size = [&](KrSize size) { ForEachExpression({{TermOfSize(size)}}, note); };
  for (const Node& node : graph.nodes) ForEachExpression(node.args, note);
  for (const ValueInfo& info : graph.values) {
    std::ranges::for_each(info.shape(), note_size);
    std::ranges::for_each(info.strides(), note_size);
  }
  const std::vector<int32_t> ready = FindBindings(graph);
  for (auto id = static_cast<ExpressionId>(matters.size()); id-- > 0;) {
    const Expression& expression = graph.expressions[id];
    if (!matters[id]) continue;
    ForEachExpression({{expression.a, expression.b}}, note);
    if (expression.op == KR_SYM_VARIABLE && ready[id] == kNobody) variables_.push_back(id);
  }
}

const PlanCache::Entry* PlanCache::Touch(std::span<const int64_t> key) {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return std::ranges::equal(entry.key, key); });
  if (found == entries_.end()) return nullptr;
  std::rotate(entries_.begin(), found, found + 1);
  return &entries_.front();
}

// Small sizes that never repeat, such as a growing position, would make each run compile for
// little.
bool PlanCache::IsWorthCompiling(std::span<const int64_t> key) {
  if (entries_.size() < capacity_ || last_paid_) return true;
  const size_t hash =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(key.data()), key.size_bytes()});
  if (std::erase(missed_, hash) > 0) return true;
  if (missed_.size() == capacity_) missed_.erase(missed_.begin());
  missed_.push_back(hash);
  return false;
}

std::shared_ptr<const CompiledPlan> PlanCache::Search(const Graph& graph, const Schedule& plain,
                                                      Bindings& bindings, uint64_t version,
                                                      bool insist) {
  if (!IsCompilingAllowed()) return nullptr;
  absl::InlinedVector<int64_t, 16> key;
  for (const ExpressionId id : variables_) {
    const KrValue number = bindings.Evaluate(ExpressionTerm(id));
    if (number.tag != KR_INT) return nullptr;
    key.push_back(number.as.i);
  }
  std::vector<Entry> dropped;  // They die after the lock has been released.
  {
    const std::lock_guard lock(mutex_);
    if (version > version_) {
      version_ = version;
      dropped.swap(entries_);
    }
    if (const Entry* entry = Touch(key)) return entry->plan;
    if (!insist && !IsWorthCompiling(key)) return nullptr;
  }
  dropped.clear();

  Entry made = {{key.begin(), key.end()}, Compile(graph, plain, bindings)};
  if (!made.plan->Gains()) made.plan = nullptr;
  if (variables_.empty() && !made.plan) declined_at_.store(version, std::memory_order_relaxed);
  dropped.reserve(1);
  const std::lock_guard lock(mutex_);
  if (version != version_) return made.plan;
  if (const Entry* entry = Touch(key)) return entry->plan;
  last_paid_ = Pays(graph, made.plan.get());
  if (entries_.size() == capacity_) {
    dropped.push_back(std::move(entries_.back()));
    entries_.pop_back();
  }
  return entries_.insert(entries_.begin(), made)->plan;
}

}  // namespace keyrail::graph
