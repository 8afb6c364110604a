#include "plugins/graph/file/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "plugins/graph/file/checksum.h"

namespace keyrail::graph {
namespace {

// Smaller ones take only milliseconds to read.
constexpr uint64_t kSmallestFile = uint64_t{8} << 20;
constexpr uint64_t kSmallestBlock = uint64_t{16} << 10;
// Linux allows a process 65,530 mappings.
constexpr int kMostRegions = 16384;
// How much is read between two looks at the lease.
constexpr uint64_t kStepBytes = uint64_t{4} << 20;
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack.
constexpr int kAccess = PROT_READ | PROT_WRITE;

int num_regions = 0;  // Of all files. The LeaseMutex guards it.

uint64_t PageSize() { return static_cast<uint64_t>(getpagesize()); }

// False where reading the bytes would raise SIGBUS. Before Linux 5.14 it cannot tell.
bool Fetch(std::string_view bytes) {
  const uint64_t lead = reinterpret_cast<uintptr_t>(bytes.data()) % PageSize();
  char* start = const_cast<char*>(bytes.data()) - lead;
  return madvise(start, lead + bytes.size(), kPopulateRead) == 0 ||
         (errno != EFAULT && errno != EHWPOISON);
}

// Other threads may read the pages meanwhile. On failure they stay as they were.
bool ReplaceByCopy(char* pages, uint64_t length) {
  void* room = mmap(nullptr, length + kHugePage, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return false;
  // Huge pages stay whole only if they move by a multiple of their size.
  const uint64_t lead =
      (reinterpret_cast<uintptr_t>(pages) - reinterpret_cast<uintptr_t>(room)) % kHugePage;
  char* copy = static_cast<char*>(room) + lead;
  if (lead > 0) munmap(room, lead);
  munmap(copy + length, kHugePage - lead);
  madvise(copy, length, MADV_HUGEPAGE);  // Only advice, so it may fail.

  bool is_whole = true;
  for (uint64_t done = 0; is_whole && done < length; done += kStepBytes) {
    const std::string_view step(pages + done, std::min(kStepBytes, length - done));
    is_whole = Fetch(step);
    if (is_whole) std::memcpy(copy + done, step.data(), step.size());
  }
  if (is_whole && mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages) {
    return true;
  }
  munmap(copy, length);
  return false;
}

}  // namespace

// What a storage knows of its block.
struct MappedFile::Handle {
  static constexpr char kTypeName[] = "mapped block";

  static KrObject* Slot() {
    static KrObject* const owner = MakeObject<Handle>().Release();
    return owner;
  }

  static Handle Of(KrStorage* storage) {
    const Value found = GetAttachment(storage, Slot());
    return found->tag == KR_OBJECT ? Unwrap<Handle>(found->as.object) : Handle{};
  }

  static void Release(void* context) {
    const std::unique_ptr<Handle> self(static_cast<Handle*>(context));
    const std::lock_guard lock(LeaseMutex());
    Region& region = self->file->regions_[self->index];
    region.is_needed = false;
    self->file->UnmapIfDone(region);
  }

  std::shared_ptr<MappedFile> file;
  size_t index = 0;
};

std::shared_ptr<MappedFile> MappedFile::Open(const InputFile& file) {
  if (file.size() < kSmallestFile) return nullptr;
  auto mapped = std::make_shared<MappedFile>(file.path());
  const std::lock_guard lock(LeaseMutex());
  const auto let_go = [self = mapped.get()] { self->LetGo(); };
  const bool is_safe = mapped->lease_.Take(file.descriptor(), let_go) && file.HasItsSize();
  return is_safe ? mapped : nullptr;
}

std::shared_ptr<MappedFile> MappedFile::Of(KrStorage* storage) { return Handle::Of(storage).file; }

MappedFile::~MappedFile() {
  const std::lock_guard lock(LeaseMutex());
  for (const Region& region : regions_) {
    if (region.pages == nullptr) continue;
    munmap(region.pages, region.length);
    --num_regions;
  }
  if (lease_.is_held()) lease_.End();
}

Storage MappedFile::Map(const InputFile& file, uint64_t position, uint64_t nbytes) {
  if (nbytes < kSmallestBlock) return nullptr;
  auto handle = std::make_unique<Handle>(shared_from_this());
  const uint64_t lead = position % PageSize();
  const uint64_t length = (lead + nbytes + PageSize() - 1) / PageSize() * PageSize();
  char* pages = nullptr;
  {
    const std::lock_guard lock(LeaseMutex());
    if (!lease_.is_held() || num_regions == kMostRegions) return nullptr;
    Region& region = regions_.emplace_back();
    pages = static_cast<char*>(mmap(nullptr, length, kAccess, MAP_PRIVATE, file.descriptor(),
                                    static_cast<off_t>(position - lead)));
    if (pages == MAP_FAILED) {
      regions_.pop_back();
      return nullptr;
    }
    // Without this advice, a file that is not in the cache comes from the disk in small requests.
    madvise(pages, length, MADV_HUGEPAGE);
    region = {pages, length, {pages + lead, nbytes}};
    handle->index = regions_.size() - 1;
    ++num_attached_;
    ++num_regions;
  }
  const Value attachment(MakeObject<Handle>(*handle));
  auto size = static_cast<int64_t>(nbytes);
  const DLTensor memory = {pages + lead, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
  Tensor tensor;
  keyrail::Check(api->dlpack_import(&memory, 0, Handle::Release, handle.get(), tensor.Out()));
  std::ignore = handle.release();
  // Nothing but Keyrail can change it, so it may be packed, re-laid and grown like any other.
  tensor->storage->flags &= ~KR_STORAGE_IMPORTED;
  SetAttachment(tensor->storage, Handle::Slot(), *attachment);
  return Storage::Share(tensor->storage);
}

void MappedFile::Check() {
  // A run asks the kernel too, since the watcher may not have had its turn yet.
  while (lease_.IsWanted() || is_ending_ || verdict_ == Verdict::kUnchecked) {
    api->yield();
    keyrail::Check(api->interrupt_check());
    const std::lock_guard lock(LeaseMutex());
    if (lease_.IsWanted()) LetGo();
    if (!SumSomeMore()) Judge();
  }
  const Verdict verdict = verdict_;
  if (verdict == Verdict::kDamaged) {
    Fail(KR_ERROR_VALUE, path_, ": the graph file is corrupted: its constants fail their checksum");
  }
  if (verdict == Verdict::kUnreadable) {
    Fail(KR_ERROR_IO, path_, ": the graph's constants are lost, since they could not be read into ",
         "memory; load the graph again");
  }
  if (verdict == Verdict::kOverwritten) {
    Fail(KR_ERROR_IO, path_, ": the graph's constants are lost, since the file was overwritten ",
         "before they could be copied; load the graph again");
  }
}

void MappedFile::Detach(KrStorage* storage) {
  const auto [file, index] = Handle::Of(storage);
  if (!file) return;
  file->Check();
  {
    const std::lock_guard lock(LeaseMutex());
    if (!file->DetachRegion(file->regions_[index])) throw std::bad_alloc();
  }
  file->Check();
}

// False if all has been summed.
bool MappedFile::SumSomeMore() {
  if (num_summed_ == regions_.size()) return false;
  Region& region = regions_[num_summed_];
  const std::string_view step = region.bytes.substr(region.num_summed, kStepBytes);
  if (Fetch(step)) {
    region.checksum = Checksum(step, region.checksum);
  } else {
    verdict_ = Verdict::kUnreadable;
  }
  region.num_summed += step.size();
  if (region.num_summed == region.bytes.size()) {
    ++num_summed_;
    UnmapIfDone(region);
  }
  return true;
}

void MappedFile::Judge() {
  if (verdict_ != Verdict::kUnchecked) return;
  uint32_t checksum = 0;
  for (size_t i = 0; i < gaps_.size(); ++i) {
    checksum = JoinChecksums(checksum, gaps_[i].checksum, gaps_[i].nbytes);
    if (i == regions_.size()) break;
    checksum = JoinChecksums(checksum, regions_[i].checksum, regions_[i].bytes.size());
  }
  verdict_ = checksum == expected_ ? Verdict::kSound : Verdict::kDamaged;
}

bool MappedFile::DetachRegion(Region& region) {
  if (!region.is_attached) return true;
  if (!ReplaceByCopy(region.pages, region.length)) return false;
  region.is_attached = false;
  if (--num_attached_ == 0) EndLease();
  return true;
}

// The one checksum covers all the blocks, so even one that nothing needs has to be summed.
void MappedFile::UnmapIfDone(Region& region) {
  if (region.is_needed || region.num_summed < region.bytes.size()) return;
  munmap(std::exchange(region.pages, nullptr), region.length);
  --num_regions;
  if (std::exchange(region.is_attached, false) && --num_attached_ == 0) EndLease();
}

void MappedFile::LetGo() {
  while (SumSomeMore()) {
  }
  for (Region& region : regions_) {
    if (DetachRegion(region)) continue;
    // Zeros keep a run that is under way from crashing. It ends in an error.
    verdict_ = Verdict::kUnreadable;
    std::ignore = mmap(region.pages, region.length, kAccess,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    region.is_attached = false;
    --num_attached_;
  }
  EndLease();
}

void MappedFile::EndLease() {
  if (!lease_.is_held()) return;
  is_ending_ = true;
  if (!lease_.End()) verdict_ = Verdict::kOverwritten;
  is_ending_ = false;
}

}  // namespace keyrail::graph
