// Tensors and their storage. Both are objects: `kr_retain(&tensor->object)`, `api->release(...)`.
#ifndef KEYRAIL_TENSOR_H_
#define KEYRAIL_TENSOR_H_

#include "dlpack/dlpack.h"
#include "keyrail/symbolic.h"

enum {
  KR_STORAGE_NO_DATA = 1 << 0,   // Has a size and a device, but no memory.
  KR_STORAGE_IMPORTED = 1 << 1,  // The memory is someone else's.
};

struct KrStorage {
  KrObject object;
  void* data;  // The device's handle: an address only on a KR_DEVICE_HOST device.
  const KrDevice* device;
  KrSize nbytes;
  // Where the bytes lie in the device's address space, or 0 if no other storage can overlap them.
  // Separate imports can overlap. A twin has the address of its original.
  uint64_t address;
  // Counts writes. The host adds one for each write that reaches a device. A mode that stops a
  // write above the device adds one itself, and may put the count back after a write-back.
  uint64_t version;
  // The masks of the keys that every tensor on it brings to a call, beside its own. Modes may write
  // it.
  uint64_t keys;
  uint32_t flags;
  // From ABI version 2. How many exports and waits keep the memory in place: while any does,
  // foreign code may write to it. Any thread may change it, so read it atomically.
  int32_t pins;
  // From ABI version 2. Goes up when the bytes may have changed with no change of `version`: before
  // a pin ends, and when `storage_copy` writes to them. Read it atomically, after `pins`.
  uint64_t uncounted_writes;
};

// How elements lie in a storage. Its layout is final.
typedef struct KrLayout {
  int32_t ndim;
  KrDType dtype;
  const KrSize* shape;
  const KrSize* strides;  // In elements, negative and zero too. As an argument, NULL is row-major.
  KrSize offset;          // In elements, from the start of the storage.
} KrLayout;

enum {
  KR_TENSOR_READ_ONLY = 1 << 0,
  KR_TENSOR_CONTIGUOUS = 1 << 1,  // Row-major with no gaps, or empty. Never set if symbolic.
  KR_TENSOR_SYMBOLIC = 1 << 2,    // `layout` holds symbols; `dl` has no shape, strides or offset.
};

struct KrTensor {
  KrObject object;
  // What a device kernel reads: the first element is `dl.byte_offset` bytes into `dl.data`, and
  // strides are never NULL. Outside a kernel take the handle from `storage`, which may have grown.
  DLTensor dl;
  KrLayout layout;  // What a shape rule or a mode reads.
  KrSize numel;
  KrStorage* storage;
  const KrDevice* device;
  uint64_t keys;  // The masks of the keys that this tensor brings to a call. Modes may write it.
  uint32_t flags;
  uint32_t itemsize;
  void* binding;  // Free for the embedding language's wrapper object. The host never follows it.
};

// The address of the first element of a tensor in host memory.
static inline void* kr_tensor_data(const KrTensor* tensor) {
  return (void*)((uintptr_t)tensor->storage->data + tensor->dl.byte_offset);
}

typedef int32_t KrOverlap;
enum {
  KR_OVERLAP_NONE = 0,
  KR_OVERLAP_SAME = 1,     // The same elements in the same places.
  KR_OVERLAP_PARTIAL = 2,  // Their byte spans meet, so they may share elements.
};

enum {
  KR_IMPORT_READ_ONLY = 1 << 0,
  KR_IMPORT_MAY_COPY = 1 << 1,  // Copy misaligned host memory instead of refusing it.
};

#endif  // KEYRAIL_TENSOR_H_
