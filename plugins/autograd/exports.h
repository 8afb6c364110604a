// Saved tensors whose memory another library can write.
//
// Such a write does not count in the storage's version. So a tensor that is saved while its memory
// is exported, or exported while it is saved, gets a checksum, which the backward pass compares.
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail::autograd {

struct Saved;

// A node's place among those that have saved tensors since the last export. Only an export finds
// out which storages they use, so a program with none pays for no index.
class RecentSaver {
 public:
  RecentSaver() = default;
  RecentSaver(const RecentSaver&) = delete;
  RecentSaver& operator=(const RecentSaver&) = delete;
  ~RecentSaver();

  void Join(KrObject* node);
  // Removes any one node. Null if there is none.
  static Object Take();

 private:
  void Leave();

  KrObject* node_ = nullptr;
  RecentSaver* next_ = nullptr;
  RecentSaver** link_ = nullptr;  // What points to this one.
};

// Of a tensor that is being saved. It is 0 unless the memory is exported.
uint64_t ChecksumIfExported(const KrTensor* x);
// Gives a checksum to each saved tensor on a storage that is about to be exported.
void NoteExport(KrStorage* storage);
bool ChangedThroughExport(const Saved& saved);

}  // namespace keyrail::autograd
