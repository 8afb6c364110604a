#include "plugins/graph/compile/packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

namespace keyrail::graph {
namespace {

// Below these there is too little to save.
constexpr double kSmallestPeak = 1 << 20;
constexpr double kSmallestTenant = 16 << 10;
constexpr double kLargestPeak = 0x1p48;  // Sums of bytes are exact up to here.
constexpr size_t kMostTenants = 4096;    // Packing takes time quadratic in their number.
constexpr double kTenantAlignment = 256;

struct Tenant {
  const Buffer* buffer;
  bool is_movable;  // Otherwise it gets a storage of its own, so it only suits a block of its size.
  double offset = 0;
};

struct SharedBlock {
  double bytes;
  std::vector<bool> is_in_use;  // By step.
  std::vector<Tenant> tenants;  // By offset.
};

class Packing {
 public:
  // `held` is by step, with each buffer in a storage of its own.
  explicit Packing(std::vector<double> held)
      : held_(std::move(held)), limit_(std::ranges::max(held_)) {}

  // The tenants come largest first. A cautious packing leaves room for each later one to have a
  // block to itself, and so never fails. A bold one counts on their finding gaps.
  bool Run(std::span<const Tenant> tenants, bool is_cautious) {
    for (const Tenant& tenant : tenants) {
      if (tenant.is_movable && !is_cautious) Release(*tenant.buffer);
    }
    return std::ranges::all_of(tenants, [&](const Tenant& tenant) {
      if (!tenant.is_movable || is_cautious) Release(*tenant.buffer);
      return Add(tenant);
    });
  }

  const std::vector<SharedBlock>& blocks() const { return blocks_; }
  const std::vector<double>& held() const { return held_; }

 private:
  void Release(const Buffer& buffer) {
    for (int32_t time = buffer.birth; time <= buffer.death; ++time) held_[time] -= buffer.bytes;
  }

  // Takes the place that keeps the fewest more bytes in use, or else starts a block.
  bool Add(Tenant tenant) {
    const Buffer& buffer = *tenant.buffer;
    SharedBlock* best = nullptr;
    double least = INFINITY;
    for (SharedBlock& block : blocks_) {
      if (!tenant.is_movable && block.bytes != buffer.bytes) continue;
      const std::optional<double> offset = FindGap(block, buffer);
      const double cost = offset ? CostOfUsing(block, buffer) : INFINITY;
      if (cost < least) std::tie(best, least, tenant.offset) = std::tuple(&block, cost, *offset);
    }
    if (best == nullptr) {
      best = &blocks_.emplace_back(buffer.bytes, std::vector<bool>(held_.size()));
      if (CostOfUsing(*best, buffer) == INFINITY) return false;
    }
    for (int32_t time = buffer.birth; time <= buffer.death; ++time) {
      if (!best->is_in_use[time]) held_[time] += best->bytes;
      best->is_in_use[time] = true;
    }
    best->tenants.insert(
        std::ranges::upper_bound(best->tenants, tenant.offset, {}, &Tenant::offset), tenant);
    return true;
  }

  static std::optional<double> FindGap(const SharedBlock& block, const Buffer& buffer) {
    double offset = 0;
    for (const Tenant& other : block.tenants) {
      if (other.buffer->birth > buffer.death || other.buffer->death < buffer.birth) continue;
      if (other.offset >= offset + buffer.bytes) break;
      const double end = other.offset + other.buffer->bytes;
      offset = std::max(offset, std::ceil(end / kTenantAlignment) * kTenantAlignment);
      if (offset + buffer.bytes > block.bytes) return std::nullopt;
    }
    return offset;
  }

  // In bytes times steps. Infinite if it would raise the peak.
  double CostOfUsing(const SharedBlock& block, const Buffer& buffer) const {
    double cost = 0;
    for (int32_t time = buffer.birth; time <= buffer.death; ++time) {
      if (block.is_in_use[time]) continue;
      if (held_[time] + block.bytes > limit_) return INFINITY;
      cost += block.bytes;
    }
    return cost;
  }

  std::vector<double> held_;
  double limit_;
  std::vector<SharedBlock> blocks_;
};

// By buffer: whether a node may keep one of its tensors, or tell where it lies in its storage.
std::vector<bool> FindExposed(Draft& draft, const Buffers& buffers) {
  std::vector<bool> exposed(buffers.all.size());
  const auto expose = [&](ValueId id) {
    const int32_t index = buffers.of_base[draft.concrete.BaseOf(id)];
    if (index != kNobody) exposed[index] = true;
  };
  for (int32_t index = 0; index < draft.num_steps(); ++index) {
    if (draft.IsTransparent(index)) continue;
    ForEachReference(draft.graph().nodes[index].args, expose);
    ForEachReference(draft.graph().nodes[index].results, expose);
  }
  return exposed;
}

std::vector<Tenant> ChooseTenants(Draft& draft, const Buffers& buffers, const KrDevice* device) {
  const std::vector<bool> exposed = FindExposed(draft, buffers);
  std::vector<Tenant> tenants;
  for (size_t i = 0; i < buffers.all.size(); ++i) {
    const Buffer& buffer = buffers.all[i];
    if (buffer.device != device || buffer.bytes < kSmallestTenant ||
        buffer.death == draft.num_steps()) {
      continue;
    }
    const bool is_from_part = draft.StepAt(buffer.birth).part != nullptr;
    tenants.push_back({&buffer, !exposed[i] && (is_from_part || draft.CanRedirect(buffer.birth))});
  }
  std::ranges::stable_sort(tenants, {}, [](const Tenant& tenant) {
    return std::pair(-tenant.buffer->bytes, tenant.is_movable);
  });
  tenants.resize(std::min(tenants.size(), kMostTenants));
  return tenants;
}

void PackDevice(Draft& draft, const Buffers& buffers, const KrDevice* device, int32_t& next_block) {
  const std::vector<double> live = CountLiveBytes(buffers.all, draft.num_steps(), device);
  const double peak = std::ranges::max(live);
  if (peak < kSmallestPeak || peak > kLargestPeak) return;
  const std::vector<Tenant> tenants = ChooseTenants(draft, buffers, device);
  Packing packing(live);
  if (!packing.Run(tenants, /*is_cautious=*/false)) {
    packing = Packing(live);
    packing.Run(tenants, /*is_cautious=*/true);
  }
  for (const SharedBlock& block : packing.blocks()) {
    for (const Tenant& tenant : block.tenants) {
      // One that fills the block gets it from the allocator's cache by itself.
      if (tenant.buffer->bytes == block.bytes) continue;
      const Home home = {.block = next_block,
                         .block_bytes = static_cast<int64_t>(block.bytes),
                         .offset = static_cast<int64_t>(tenant.offset)};
      for (const auto& [id, time] : tenant.buffer->holders) draft.Settle(id, time, home);
    }
    ++next_block;
  }
  for (size_t time = 0; time < live.size(); ++time) {
    draft.plan.held_bytes[time] += packing.held()[time] - live[time];
  }
}

}  // namespace

std::vector<double> CountLiveBytes(std::span<const Buffer> buffers, int32_t num_steps,
                                   const KrDevice* device) {
  std::vector<double> live(num_steps + 2);
  for (const Buffer& buffer : buffers) {
    if (device != nullptr && buffer.device != device) continue;
    live[buffer.birth] += buffer.bytes;
    live[buffer.death + 1] -= buffer.bytes;
  }
  live.resize(num_steps);
  std::partial_sum(live.begin(), live.end(), live.begin());
  return live;
}

void PackBuffers(Draft& draft, const Buffers& buffers) {
  if (draft.concrete.has_hidden_aliases()) return;
  std::vector<const KrDevice*> devices;
  int32_t next_block = 0;
  for (const Buffer& buffer : buffers.all) {
    if (std::ranges::count(devices, buffer.device) > 0) continue;
    devices.push_back(buffer.device);
    PackDevice(draft, buffers, buffer.device, next_block);
  }
}

}  // namespace keyrail::graph
