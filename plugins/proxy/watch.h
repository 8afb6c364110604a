// Notices changes to a trace's tensors that none of its calls made, which a graph would miss.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/proxy/graph.h"

namespace keyrail::proxy {

// It holds no storage alive. Its trace serializes the calls.
class Watch {
 public:
  // A source's memory may be shared with a library whose writes change no version.
  void AddSource(const KrTensor* tensor);
  void Add(KrStorage* storage);
  // Before a call that is given the tensor.
  void Use(const KrTensor* tensor);
  // Around a call that writes to the storage.
  void BeforeWrite(const KrStorage* storage);
  void AfterWrite(KrStorage* storage);
  // Says whether versions count from now on, and gives the earlier setting.
  bool CompareVersions(bool on);
  // Raises if anything has changed.
  void Finish();

 private:
  struct Entry {
    WeakRef<KrObject> storage;
    uint64_t version = 0;
    std::optional<uint32_t> checksum;
  };

  Entry& EntryOf(KrStorage* storage);
  void CheckVersion(const KrStorage* storage, const Entry& entry);
  void CheckContents(const KrStorage* storage, const Entry& entry);
  template <typename Visit>
  void ForEachImportMeeting(const KrStorage* storage, Visit&& visit);

  // A weak reference keeps the key's address from being used again.
  HashMap<const KrStorage*, Entry> entries_;
  std::vector<const KrStorage*> imports_;
  bool compares_versions_ = false;
  std::string change_;  // Raised only at the end, where the function cannot catch it.
};

}  // namespace keyrail::proxy
