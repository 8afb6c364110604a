// Each thread keeps the plans of its last few Fourier transforms.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "libs/fourier/bundle_loops.h"
#include "libs/fourier/transform.h"
#include "libs/per_thread/per_thread.h"

namespace keyrail::cpu {

struct KeptPlan {
  const void* type;
  const void* loops;
  fourier::Transform transform;
  int64_t bytes;
  std::shared_ptr<const void> plan;
};

template <typename Plan, typename T>
std::shared_ptr<const Plan> PlanFor(const fourier::BundleLoops<T>& loops,
                                    const fourier::Transform& transform) {
  constexpr size_t kMostPlans = 16;
  constexpr int64_t kMostBytes = 16 << 20;
  static char type;                                 // Only its address matters.
  auto& kept = PerThread<std::vector<KeptPlan>>();  // The latest is last.
  const auto found = std::ranges::find_if(kept, [&](const KeptPlan& each) {
    return each.type == &type && each.loops == &loops && each.transform == transform;
  });
  if (found != kept.end()) {
    std::rotate(found, found + 1, kept.end());
    return std::static_pointer_cast<const Plan>(kept.back().plan);
  }
  auto plan = std::make_shared<const Plan>(loops, transform);
  if (plan->table_bytes() > kMostBytes) return plan;
  kept.push_back({&type, &loops, transform, plan->table_bytes(), plan});
  int64_t bytes = 0;
  for (const KeptPlan& each : kept) bytes += each.bytes;
  for (; kept.size() > kMostPlans || bytes > kMostBytes; kept.erase(kept.begin())) {
    bytes -= kept.front().bytes;
  }
  return plan;
}

}  // namespace keyrail::cpu
