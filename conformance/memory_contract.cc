// Allocation and copies.

#include <algorithm>
#include <vector>

#include "conformance/contract.h"

namespace keyrail::conformance {
namespace {

constexpr int64_t kSizes[] = {1, 2, 3, 7, 16, 31, 33, 64, 255, 1000, 4097, 65'539};
constexpr int64_t kOffsets[] = {0, 1, 5, 32, 67};
constexpr int64_t kMargin = 128;

// Copies a piece of one storage into another, and checks every byte of both.
void CheckCopy(const KrDevice* to, int64_t to_offset, const KrDevice* from, int64_t from_offset,
               int64_t nbytes) {
  const Storage source_bytes = Noise(nbytes + kMargin, nbytes + from_offset);
  const Storage expected = Noise(nbytes + kMargin, ~(nbytes + to_offset));
  const Storage source = CopyTo(from, source_bytes);
  const Storage destination = CopyTo(to, expected);
  Copy(destination, to_offset, source, from_offset, nbytes);
  std::memcpy(&BytesOf(expected)[to_offset], &BytesOf(source_bytes)[from_offset], nbytes);
  const std::string situation = Concat("after a copy of ", nbytes, " bytes from ", from->label,
                                       " + ", from_offset, " to ", to->label, " + ", to_offset);
  ExpectBytes(destination, expected, situation);
  ExpectBytes(source, source_bytes, situation + ", in the source");
}

const char* CheckCopies(const KrDevice* to, const KrDevice* from) {
  for (const int64_t nbytes : kSizes) {
    for (const int64_t to_offset : kOffsets) {
      for (const int64_t from_offset : kOffsets)
        CheckCopy(to, to_offset, from, from_offset, nbytes);
    }
  }
  return nullptr;
}

const char* Allocation(const KrDevice* device) {
  std::vector<Storage> blocks(4 * std::size(kSizes));
  for (int round = 0; round < 3; ++round) {
    const auto noise = [&](size_t i) { return Noise(kSizes[i % std::size(kSizes)], i); };
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (!blocks[i]) blocks[i] = CopyTo(device, noise(i));
    }
    for (size_t i = 0; i < blocks.size(); ++i) {
      ExpectBytes(blocks[i], noise(i), "after a copy to one of several live blocks and back");
      if ((i + round) % 3 == 0) blocks[i] = nullptr;
    }
    Check(api->memory_empty_cache(device));
  }
  return nullptr;
}

const char* CopyWithin(const KrDevice* device) {
  const Storage expected = Noise(1000, 0);
  const Storage storage = CopyTo(device, expected);
  for (const auto& [to, from] : {std::pair(3, 500), std::pair(401, 100)}) {
    Copy(storage, to, storage, from, 301);
    std::memcpy(&BytesOf(expected)[to], &BytesOf(expected)[from], 301);
    ExpectBytes(storage, expected, "after a copy within one block");
  }
  return CheckCopies(device, device);
}

const char* CopyBetween(const KrDevice* device) {
  const KrDevice* other = SiblingOf(device);
  if (other == nullptr) return kOnlyOneDevice;
  CheckCopies(other, device);
  return CheckCopies(device, other);
}

// Larger than a staging buffer is likely to be.
const char* CopyLarge(const KrDevice* device) {
  constexpr int64_t kLarge = (17 << 20) + 5;
  if (!TryAllocating(device, 3 * kLarge)) return "the device has too little memory for it";
  CheckCopy(device, 3, device, 1, kLarge);
  return nullptr;
}

// A tensor may start at any byte of a block. Where handles are addresses, others compute with them.
const char* Alignment(const KrDevice* device) {
  for (const int64_t nbytes : kSizes) {
    const Storage block = NewStorage(device, nbytes);
    if (block->address % 16 != 0) {
      Fail(KR_ERROR_DEVICE, "a block of ", nbytes, " bytes starts ", block->address % 16,
           " past a multiple of 16, which complex128 needs");
    }
  }
  for (int64_t offset = 0; offset <= 64; ++offset) {
    for (const int64_t other : {int64_t{0}, offset, 64 - offset}) {
      CheckCopy(device, offset, device, other, 192 + other);
      CheckCopy(device, offset, api->device_host(), other, 192 + other);
      CheckCopy(api->device_host(), other, device, offset, 192 + other);
    }
  }
  return nullptr;
}

// Takes ever larger blocks until the device has no more, or far more than tests should take from a
// machine that may share its memory. Returns how many bytes it got.
int64_t Exhaust(const KrDevice* device) {
  std::vector<Storage> held;
  int64_t total = 0;
  for (int64_t nbytes = 4096; nbytes <= 64 << 20; nbytes *= 2) {
    if (!held.emplace_back(TryAllocating(device, nbytes))) break;
    total += nbytes;
  }
  return total;
}

const char* OutOfMemory(const KrDevice* device) {
  const Storage bytes = Noise(1000, 0);
  const Storage survivor = CopyTo(device, bytes);
  constexpr int64_t kImpossible = int64_t{1} << 60;
  if (TryAllocating(device, kImpossible)) {
    Fail(KR_ERROR_DEVICE, "it claims to have allocated ", kImpossible, " bytes");
  }
  const int64_t room = Exhaust(device);
  for (int round = 0; round < 3; ++round) {
    Check(api->memory_empty_cache(device));
    if (const int64_t now = Exhaust(device); now < room) {
      Fail(KR_ERROR_DEVICE, "it had room for ", room, " bytes, and after they were freed for ",
           now);
    }
  }
  Check(api->memory_empty_cache(device));
  ExpectBytes(survivor, bytes, "after an allocation failed");
  CheckCopy(device, 0, device, 0, 1000);
  return nullptr;
}

constexpr Clause kMemoryClauses[] = {
    {"allocation", Allocation, true},
    {"copy-to-device",
     [](const KrDevice* device) { return CheckCopies(device, api->device_host()); }, true},
    {"copy-to-host", [](const KrDevice* device) { return CheckCopies(api->device_host(), device); },
     true},
    {"copy-within", CopyWithin, true},
    {"copy-between", CopyBetween},
    {"copy-large", CopyLarge},
    {"alignment", Alignment, true},
    {"out-of-memory", OutOfMemory},
};

}  // namespace

std::span<const Clause> MemoryClauses() { return kMemoryClauses; }

const KrDevice* SiblingOf(const KrDevice* device) {
  const KrDevice* other = GetDevice(Concat(device->type, device->index == 0 ? ":1" : ":0").c_str());
  KrError* absent = api->device_check(other);
  if (absent == nullptr) return other;
  api->error_free(absent);
  return nullptr;
}

void ExpectBytes(const Storage& actual, const Storage& expected, const std::string& situation) {
  // The margin is for a copy that overruns on the host, and the noise for one that stops short.
  const int64_t nbytes = expected->nbytes;
  const Storage wanted = Noise(nbytes + kMargin, ~uint64_t{0});
  const Storage found = CopyTo(api->device_host(), wanted);
  std::memcpy(wanted->data, expected->data, nbytes);
  Copy(found, 0, actual, 0, nbytes);
  if (std::memcmp(found->data, wanted->data, found->nbytes) == 0) return;
  const auto [got, want] = std::ranges::mismatch(BytesOf(found), BytesOf(wanted));
  Fail(KR_ERROR_DEVICE, situation, ", byte ", got - BytesOf(found).begin(), " of ", nbytes, " is ",
       *got, " and should be ", *want);
}

}  // namespace keyrail::conformance
