// Notices changes to a trace's tensors that none of its calls made, which a graph would miss.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "libs/fingerprint/fingerprint.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/graph_names.h"

namespace keyrail::proxy {

// Says that a storage is a read-only mapping. A trace then looks only at its small operands.
void MarkAsMapped(KrStorage* storage);

// It holds no storage alive. Its trace serializes the calls.
class Watch {
 public:
  // A source's memory may be shared with a library whose writes change no version.
  void AddSource(const KrTensor* tensor);
  void Add(KrStorage* storage);
  // Before `op`, or none, is given the operand, which lies in the storage or in its twin.
  void Use(const KrStorage* storage, const KrOp* op, const KrTensor* operand);
  // Around a call that writes to the tensor.
  void BeforeWrite(const KrOp* op, const KrTensor* tensor);
  void AfterWrite(const KrOp* op, const KrTensor* tensor);
  // For a change of the version that is no write. The storage is only looked up.
  void Expect(const KrStorage* storage, int64_t change);
  // Says whether versions count from now on, and gives the earlier setting.
  bool CompareVersions(bool on);
  // Raises if anything has changed.
  void Finish();

 private:
  // Shared memory is summed in chunks, so that the work follows what the calls touch.
  struct Chunk {
    Fingerprint checksum = 0;
    uint8_t uses = 0;  // It has no checksum before the first.
  };
  struct Contents {
    int64_t nbytes;
    bool is_mapped;
    std::vector<Chunk> chunks;
  };
  struct Entry {
    WeakRef<KrObject> storage;
    uint64_t version = 0;
    std::unique_ptr<Contents> contents;  // Only for shared memory.
  };

  Entry& EntryOf(KrStorage* storage);
  void CheckVersion(const KrStorage* storage, const Entry& entry);
  void CheckChunk(const KrStorage* storage, const Contents& contents, int64_t index);
  void UseContents(const KrStorage* storage, Contents& contents, const KrOp* op,
                   const KrTensor* operand);
  template <typename Visit>
  void ForEachWrittenChunk(const KrOp* op, const KrTensor* tensor, Visit&& visit);

  // A weak reference keeps the key's address from being used again.
  HashMap<const KrStorage*, Entry> entries_;
  std::vector<const KrStorage*> shared_;
  bool compares_versions_ = false;
  std::string change_;  // Raised only at the end, where the function cannot catch it.
};

}  // namespace keyrail::proxy
