#include "plugins/proxy/watch.h"

#include <algorithm>
#include <utility>

#include "plugins/graph/ir/placement.h"

namespace keyrail::proxy {
namespace {

// A storage of one chunk is summed at each use.
constexpr int64_t kChunkBytes = 64 << 10;
// In a larger one a chunk is summed at this many uses, around each write, and at the end.
constexpr uint8_t kUsesSummed = 2;

struct MappedMark {
  static constexpr char kTypeName[] = "mark of mapped memory";
};
KrObject* TheMappedMark() {
  static KrObject* const mark = MakeObject<MappedMark>().Release();
  return mark;
}

uint64_t VersionOf(const KrStorage* storage) {
  return __atomic_load_n(&storage->version, __ATOMIC_RELAXED);
}

Fingerprint ChecksumOf(const KrStorage* storage, int64_t nbytes, int64_t chunk) {
  const int64_t begin = chunk * kChunkBytes;
  return FingerprintOf(static_cast<const char*>(storage->data) + begin,
                       std::min(kChunkBytes, nbytes - begin));
}

// Bytes from the start of a storage.
struct Reach {
  int64_t begin = 0;
  int64_t end = 0;
};

// Those that a call may read or write through one of its tensors.
Reach ReachOf(const KrOp* op, const KrTensor* tensor) {
  if (op == nullptr || HasTag(op, KR_OP_VIEW | KR_OP_IN_PLACE_VIEW) || tensor->numel == 0)
    return {};
  const Footprint footprint(tensor, HasTag(op, KR_OP_USES_OFFSET));
  if (footprint.begin == footprint.end) return {0, INT64_MAX / 2};  // It depends on data.
  const auto start = static_cast<int64_t>(tensor->storage->address);
  return {footprint.begin - start, footprint.end - start};
}

template <typename Visit>
void ForEachChunk(Reach reach, int64_t nbytes, Visit&& visit) {
  const int64_t begin = std::max<int64_t>(reach.begin, 0);
  const int64_t end = std::min(reach.end, nbytes);
  for (int64_t i = begin / kChunkBytes; begin < end && i * kChunkBytes < end; ++i) visit(i);
}

}  // namespace

void MarkAsMapped(KrStorage* storage) { SetAttachment(storage, TheMappedMark(), kr_bool(true)); }

Watch::Entry& Watch::EntryOf(KrStorage* storage) {
  const auto [found, added] = entries_.try_emplace(storage);
  if (added) {
    found->second.storage = WeakRef(AsObject(storage));
    found->second.version = VersionOf(storage);
  }
  return found->second;
}

void Watch::Add(KrStorage* storage) { EntryOf(storage); }

void Watch::AddSource(const KrTensor* tensor) {
  KrStorage* storage = tensor->storage;
  Entry& entry = EntryOf(storage);
  const bool shared = (storage->flags & KR_STORAGE_IMPORTED) != 0 ||
                      __atomic_load_n(&storage->pins, __ATOMIC_RELAXED) != 0;
  if (entry.contents || !shared || !HasData(tensor) || !IsHost(tensor->device) ||
      storage->nbytes == 0) {
    return;
  }
  auto contents = std::make_unique<Contents>(
      storage->nbytes, GetAttachment(storage, TheMappedMark())->tag != KR_NONE,
      std::vector<Chunk>((storage->nbytes + kChunkBytes - 1) / kChunkBytes));
  if (contents->chunks.size() == 1)
    contents->chunks[0] = {ChecksumOf(storage, storage->nbytes, 0), 1};
  shared_.push_back(storage);
  entry.contents = std::move(contents);
}

void Watch::CheckVersion(const KrStorage* storage, const Entry& entry) {
  if (!compares_versions_ || entry.version == VersionOf(storage)) return;
  change_ =
      "a tensor that the function uses was written to out of the trace's sight, as by another "
      "thread, so a graph would miss that write; make it on the thread that is traced";
}

void Watch::CheckChunk(const KrStorage* storage, const Contents& contents, int64_t index) {
  const Chunk& chunk = contents.chunks[index];
  if (!change_.empty() || chunk.uses == 0 ||
      chunk.checksum == ChecksumOf(storage, contents.nbytes, index)) {
    return;
  }
  change_ = Concat("memory of ", contents.nbytes,
                   " bytes that is shared with another library, such as NumPy, changed after the "
                   "trace had met it, so a graph would see only its last contents; give operators "
                   "a copy, as in array.copy()");
}

void Watch::UseContents(const KrStorage* storage, Contents& contents, const KrOp* op,
                        const KrTensor* operand) {
  if (contents.chunks.size() == 1) return CheckChunk(storage, contents, 0);
  const Reach reach = ReachOf(op, operand);
  if (contents.is_mapped && reach.end - reach.begin > kChunkBytes) return;
  ForEachChunk(reach, contents.nbytes, [&](int64_t index) {
    Chunk& chunk = contents.chunks[index];
    if (chunk.uses == kUsesSummed) return;
    CheckChunk(storage, contents, index);
    if (chunk.uses++ == 0) chunk.checksum = ChecksumOf(storage, contents.nbytes, index);
  });
}

void Watch::Use(const KrStorage* storage, const KrOp* op, const KrTensor* operand) {
  const auto found = entries_.find(storage);
  if (found == entries_.end()) return;
  const Entry& entry = found->second;
  CheckVersion(storage, entry);
  if (entry.contents) UseContents(storage, *entry.contents, op, operand);
}

// Separate imports can overlap each other, and memory that was exported.
template <typename Visit>
void Watch::ForEachWrittenChunk(const KrOp* op, const KrTensor* tensor, Visit&& visit) {
  if (shared_.empty() || !HasData(tensor) || !IsHost(tensor->device)) return;
  const Reach written = ReachOf(op, tensor);
  for (const KrStorage* storage : shared_) {
    const Entry& entry = entries_.at(storage);
    const Object alive = entry.storage.Lock();
    if (!alive || !StoragesMeet(storage, tensor->storage)) continue;
    const auto shift = static_cast<int64_t>(tensor->storage->address - storage->address);
    ForEachChunk({written.begin + shift, written.end + shift}, entry.contents->nbytes,
                 [&](int64_t index) { visit(storage, *entry.contents, index); });
  }
}

void Watch::BeforeWrite(const KrOp* op, const KrTensor* tensor) {
  ForEachWrittenChunk(op, tensor, [&](const KrStorage* storage, Contents& contents, int64_t index) {
    CheckChunk(storage, contents, index);
  });
}

void Watch::AfterWrite(const KrOp* op, const KrTensor* tensor) {
  EntryOf(tensor->storage).version = VersionOf(tensor->storage);
  ForEachWrittenChunk(op, tensor, [](const KrStorage* storage, Contents& contents, int64_t index) {
    contents.chunks[index] = {ChecksumOf(storage, contents.nbytes, index), 1};
  });
}

void Watch::Expect(const KrStorage* storage, int64_t change) {
  const auto found = entries_.find(storage);
  if (found != entries_.end()) found->second.version += change;
}

bool Watch::CompareVersions(bool on) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto current = next++;
    auto& [storage, entry] = *current;
    if (const Object alive = entry.storage.Lock()) {
      CheckVersion(storage, entry);
      entry.version = VersionOf(storage);
    } else {
      if (entry.contents) std::erase(shared_, storage);
      entries_.erase(current);
    }
  }
  return std::exchange(compares_versions_, on);
}

void Watch::Finish() {
  for (auto& [storage, entry] : entries_) {
    const Object alive = entry.storage.Lock();
    if (!alive) continue;
    CheckVersion(storage, entry);
    for (int64_t i = 0; entry.contents && i < std::ssize(entry.contents->chunks); ++i) {
      CheckChunk(storage, *entry.contents, i);
    }
  }
  if (!change_.empty()) Fail(KR_ERROR_RUNTIME, change_);
}

}  // namespace keyrail::proxy
