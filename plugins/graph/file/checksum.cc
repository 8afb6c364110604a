#include "plugins/graph/file/checksum.h"

#include <cstring>

#include "absl/crc/crc32c.h"

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

namespace keyrail::graph {
namespace {

#ifdef __x86_64__
// Below this, joining the stripes costs more than they save.
constexpr size_t kShortestStripe = 1024;

// Abseil uses the instruction only if it was itself compiled for it, which a packaged one is not.
// Each step takes three cycles, so three stripes go side by side. `stripe` is a multiple of 8.
[[gnu::target("sse4.2")]] uint32_t ChecksumOfStripes(std::string_view bytes, size_t stripe,
                                                     uint32_t so_far) {
  const auto word = [&](size_t position) {
    uint64_t found = 0;
    std::memcpy(&found, &bytes[position], sizeof(found));
    return found;
  };
  uint64_t first = ~so_far;
  uint64_t second = UINT32_MAX;
  uint64_t third = UINT32_MAX;
  for (size_t i = 0; i < stripe; i += sizeof(uint64_t)) {
    first = _mm_crc32_u64(first, word(i));
    second = _mm_crc32_u64(second, word(stripe + i));
    third = _mm_crc32_u64(third, word(2 * stripe + i));
  }
  const auto finish = [](uint64_t state) { return ~static_cast<uint32_t>(state); };
  return JoinChecksums(JoinChecksums(finish(first), finish(second), stripe), finish(third), stripe);
}
#endif

}  // namespace

uint32_t Checksum(std::string_view bytes, uint32_t so_far) {
#ifdef __x86_64__
  const size_t stripe = bytes.size() / 24 * 8;
  if (stripe >= kShortestStripe && __builtin_cpu_supports("sse4.2")) {
    so_far = ChecksumOfStripes(bytes, stripe, so_far);
    bytes.remove_prefix(3 * stripe);
  }
#endif
  return static_cast<uint32_t>(absl::ExtendCrc32c(absl::crc32c_t(so_far), bytes));
}

uint32_t JoinChecksums(uint32_t first, uint32_t second, uint64_t second_bytes) {
  return static_cast<uint32_t>(
      absl::ConcatCrc32c(absl::crc32c_t(first), absl::crc32c_t(second), second_bytes));
}

}  // namespace keyrail::graph
