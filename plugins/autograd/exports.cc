#include "plugins/autograd/exports.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "libs/contracts/keys.h"
#include "libs/fingerprint/fingerprint.h"
#include "plugins/autograd/node.h"

namespace keyrail::autograd {
namespace {

RecentSaver* newest_saver = nullptr;
size_t num_savers = 0;  // With those that an export has indexed.

// A storage's attachment: the nodes that have saved a tensor on it with no checksum.
struct Savers {
  static constexpr char kTypeName[] = "autograd savers";

  std::vector<WeakRef<KrObject>> nodes;
};

// The caller holds no lock.
Object SaversOf(KrStorage* storage) {
  static KrObject* const owner = MakeObject<Savers>().Release();
  if (Value slot = GetAttachment(storage, owner); slot->tag == KR_OBJECT) {
    return Object::Adopt(slot.Release().as.object);
  }
  Object savers = MakeObject<Savers>();
  SetAttachment(storage, owner, Borrow(savers));
  return savers;
}

struct Axis {
  int64_t size;
  int64_t step;  // In bytes.
};

uint64_t HashRuns(uint64_t hash, const char* start, size_t run, std::span<const Axis> axes) {
  if (axes.empty()) {
    const Fingerprint print = FingerprintOf(start, run);
    return absl::HashOf(hash, static_cast<uint64_t>(print >> 64), static_cast<uint64_t>(print));
  }
  for (int64_t i = 0; i < axes.back().size; ++i) {
    hash = HashRuns(hash, start + i * axes.back().step, run, axes.first(axes.size() - 1));
  }
  return hash;
}

// Of the elements alone, so the rest of the storage is free to change. It is never 0.
uint64_t ChecksumOf(const KrTensor* x) {
  if (x->numel == 0) return 1;
  absl::InlinedVector<Axis, 4> axes;
  int64_t lowest = x->layout.offset * x->itemsize;
  size_t extent = x->itemsize;
  for (int i = 0; i < RankOf(x); ++i) {
    const int64_t size = x->layout.shape[i];
    if (size == 1 || x->layout.strides[i] == 0) continue;
    const int64_t step = x->layout.strides[i] * x->itemsize;
    lowest += std::min<int64_t>(step, 0) * (size - 1);
    extent += std::abs(step) * (size - 1);
    axes.push_back({size, std::abs(step)});
  }
  std::ranges::sort(axes, {}, &Axis::step);
  std::span<const Axis> outer = axes;
  int64_t run = x->itemsize;
  for (; !outer.empty() && outer[0].step == run; outer = outer.subspan(1)) run *= outer[0].size;

  if (IsHost(x->device)) {
    return HashRuns(0, static_cast<const char*>(x->storage->data) + lowest, run, outer) | 1;
  }
  Ref<KrStorage> copy;
  Check(api->storage_new(api->device_host(), static_cast<KrSize>(extent), 0, copy.Out()));
  Check(api->storage_copy(copy.get(), 0, x->storage, lowest, extent));
  return HashRuns(0, static_cast<const char*>(copy->data), run, outer) | 1;
}

bool OthersCanWrite(const KrStorage* storage) {
  // Only Keyrail can import the memory of an extension device.
  return (storage->flags & KR_STORAGE_NO_DATA) == 0 && storage->device->dl.device_type != kDLExtDev;
}

// Calls `visit(slot, alias)`, with no lock, for each current saved tensor that has no checksum.
template <typename Visit>
void ForEachUnchecked(KrObject* object, const Visit& visit) {
  absl::InlinedVector<std::pair<Saved*, Tensor>, 4> found;
  {
    const Lock lock = LockGraph();
    const auto add = [&](Saved& saved) {
      if (!saved.alias || saved.checksum != 0) return;
      if (__atomic_load_n(&saved.alias->storage->version, __ATOMIC_RELAXED) != saved.version)
        return;
      found.emplace_back(&saved, saved.alias);
    };
    for (Input& input : Node::Of(object).inputs) add(input.saved);
    for (Output& output : Node::Of(object).outputs) add(output.saved);
    if (const auto& observers = Node::Of(object).observers) {
      std::ranges::for_each(observers->captured, add);
    }
  }
  for (const auto& [slot, alias] : found) visit(*slot, alias.get());
}

void IndexRecentSavers() {
  while (const Object node = RecentSaver::Take()) {
    ForEachUnchecked(node.get(), [&](Saved& /*slot*/, const KrTensor* alias) {
      const Object savers = SaversOf(alias->storage);
      const Lock lock = LockGraph();
      std::vector<WeakRef<KrObject>>& nodes = Unwrap<Savers>(savers.get()).nodes;
      if (nodes.size() == nodes.capacity()) {
        std::erase_if(nodes, [](const WeakRef<KrObject>& saver) { return saver.expired(); });
        nodes.reserve(2 * nodes.size());
      }
      nodes.emplace_back(node.get());
    });
  }
}

}  // namespace

RecentSaver::~RecentSaver() {
  if (node_ == nullptr) return;
  const Lock lock = LockGraph();
  --num_savers;
  Leave();
}

void RecentSaver::Join(KrObject* node) {
  node_ = node;
  const Lock lock = LockGraph();
  ++num_savers;
  link_ = &newest_saver;
  next_ = std::exchange(newest_saver, this);
  if (next_ != nullptr) next_->link_ = &next_;
}

void RecentSaver::Leave() {
  if (link_ == nullptr) return;
  if (next_ != nullptr) next_->link_ = link_;
  *std::exchange(link_, nullptr) = next_;
}

Object RecentSaver::Take() {
  const Lock lock = LockGraph();
  while (RecentSaver* saver = newest_saver) {
    saver->Leave();
    if (api->weak_lock(saver->node_) != 0) return Object::Adopt(saver->node_);
  }
  return nullptr;
}

uint64_t ChecksumIfExported(const KrTensor* x) {
  if (__atomic_load_n(&x->storage->pins, __ATOMIC_RELAXED) == 0) return 0;
  // Under functional mode the memory lags behind the values.
  if (keys::kFunctional.top() != nullptr || !OthersCanWrite(x->storage)) return 0;
  return ChecksumOf(x);
}

void NoteExport(KrStorage* storage) {
  if (const Lock lock = LockGraph(); num_savers == 0 || !OthersCanWrite(storage)) return;
  IndexRecentSavers();
  const Object savers = SaversOf(storage);
  std::vector<WeakRef<KrObject>> nodes;
  {
    const Lock lock = LockGraph();
    nodes.swap(Unwrap<Savers>(savers.get()).nodes);
  }
  for (const WeakRef<KrObject>& saver : nodes) {
    const Object node = saver.Lock();
    if (!node) continue;
    ForEachUnchecked(node.get(), [&](Saved& slot, const KrTensor* alias) {
      if (alias->storage != storage) return;
      const uint64_t checksum = ChecksumOf(alias);
      const Lock lock = LockGraph();
      slot.checksum = checksum;
    });
  }
}

bool ChangedThroughExport(const Saved& saved) {
  return saved.checksum != 0 && saved.alias && ChecksumOf(saved.alias.get()) != saved.checksum;
}

}  // namespace keyrail::autograd
