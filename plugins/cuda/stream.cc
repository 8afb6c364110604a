#include "plugins/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace keyrail::cuda {
namespace {

constexpr uint64_t kSlabBytes = 2 << 20;

constinit std::mutex pool_mutex;

std::vector<Stream*>& Pool() {
  static auto* const pool = new std::vector<Stream*>();
  return *pool;
}

// Null if it has none of this GPU.
Stream* TakeFromPool(const Gpu& gpu) {
  const std::lock_guard lock(pool_mutex);
  const auto found = std::ranges::find_if(Pool(), [&](Stream* s) { return &s->gpu() == &gpu; });
  if (found == Pool().end()) return nullptr;
  Stream* stream = *found;
  Pool().erase(found);
  return stream;
}

std::byte* AllocatePinned(size_t nbytes) {
  void* bytes = nullptr;
  KEYRAIL_CU(cuMemHostAlloc, &bytes, nbytes, 0);
  return static_cast<std::byte*>(bytes);
}

}  // namespace

Stream& Stream::Open(Gpu& gpu) {
  const Replay replay = ReplayFromEnvironment();
  Stream* stream = TakeFromPool(gpu);
  if (stream == nullptr) {
    const ContextScope scope(gpu);
    stream = new Stream(gpu);
  }
  stream->batcher_.set_replay(replay);
  return *stream;
}

void Stream::Close() {
  batcher_.DropGraphs();
  const std::lock_guard lock(pool_mutex);
  Pool().push_back(this);
}

// The driver's own staging of pageable memory may wait for the stream, and it would read memory
// that another library has pinned after returning.
void Stream::Upload(CUdeviceptr to, const std::byte* from, uint64_t nbytes) {
  if (nbytes > kSlabBytes / 16) api->yield();
  CUstream stream = Handle();
  const std::lock_guard lock(upload_mutex_);
  for (uint64_t done = 0, piece = 0; done < nbytes; done += piece) {
    piece = std::min(nbytes - done, kSlabBytes);
    if (slab_used_ + piece > kSlabBytes) {
      KEYRAIL_CU(cuEventRecord, slabs_[slab_].emptied, stream);
      const Slab& other = slabs_[1 - slab_];
      api->yield();
      if (other.emptied != nullptr) KEYRAIL_CU(cuEventSynchronize, other.emptied);
      slab_ = 1 - slab_;
      slab_used_ = 0;
    }
    Slab& slab = slabs_[slab_];
    if (slab.bytes == nullptr) slab.bytes = AllocatePinned(kSlabBytes);
    if (slab.emptied == nullptr) KEYRAIL_CU(cuEventCreate, &slab.emptied, CU_EVENT_DISABLE_TIMING);
    std::memcpy(slab.bytes + slab_used_, from + done, piece);
    KEYRAIL_CU(cuMemcpyHtoDAsync, to + done, slab.bytes + slab_used_, piece, stream);
    slab_used_ += (piece + 255) / 256 * 256;
  }
}

}  // namespace keyrail::cuda
