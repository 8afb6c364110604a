// The blocks of a graph file that are mapped instead of read.
//
// A mapping would show later writes to its file, and crash the reader once the file was truncated.
// So a file is mapped only under a lease. When a writer turns up, it waits while every block is
// *detached*: replaced, at the same address, by a copy in the process's own memory. A write to a
// block during that copy could be lost, so whoever may write to one detaches it first.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "keyrail/sdk/call.h"
#include "plugins/graph/file/disk.h"
#include "plugins/graph/file/lease.h"

namespace keyrail::graph {

// Its storages keep it alive. Any thread may use it.
class MappedFile : public std::enable_shared_from_this<MappedFile> {
 public:
  // Null if the file is too small to be worth mapping, or no lease can protect it.
  static std::shared_ptr<MappedFile> Open(const InputFile& file);
  // The file from which a storage was mapped, or null.
  static std::shared_ptr<MappedFile> Of(KrStorage* storage);
  // Checks the storage's file, and detaches its block. Does nothing to any other storage.
  static void Detach(KrStorage* storage);

  explicit MappedFile(std::string path) : path_(std::move(path)) {}
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  // ---- For the reader

  // A host storage that nobody may read before Check. Null if the block is to be read instead.
  Storage Map(const InputFile& file, uint64_t position, uint64_t nbytes);
  // The checksum of bytes that were read: those before each mapped block in turn, and then those
  // after the last.
  void NoteGap(uint32_t checksum, uint64_t nbytes) { gaps_.push_back({checksum, nbytes}); }
  // What all the gaps and blocks together have to come to.
  void Expect(uint32_t checksum) { expected_ = checksum; }

  // Fails unless the blocks hold what was saved. The first call reads them all.
  void Check();

 private:
  enum class Verdict : uint8_t { kUnchecked, kSound, kDamaged, kUnreadable, kOverwritten };
  struct Gap {
    uint32_t checksum;
    uint64_t nbytes;
  };
  // Each has a mapping of its own, so that it can be detached or freed alone.
  struct Region {
    char* pages;  // Null once they are unmapped.
    uint64_t length;
    std::string_view bytes;
    uint64_t num_summed = 0;
    uint32_t checksum = 0;
    bool is_attached = true;
    bool is_needed = true;  // Whether its storage lives.
  };
  struct Handle;

  // These need the LeaseMutex.
  bool SumSomeMore();
  void Judge();
  bool DetachRegion(Region& region);
  void UnmapIfDone(Region& region);
  void LetGo();
  void EndLease();

  const std::string path_;
  Lease lease_;
  std::vector<Region> regions_;
  size_t num_summed_ = 0;
  size_t num_attached_ = 0;
  std::vector<Gap> gaps_;
  uint32_t expected_ = 0;
  std::atomic<Verdict> verdict_ = Verdict::kUnchecked;
  std::atomic<bool> is_ending_ = false;  // While the lease ends, and the verdict may yet change.
};

}  // namespace keyrail::graph
