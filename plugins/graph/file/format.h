// The constants of the graph file format, which docs/reference/graph-files.md specifies. Files that
// exist depend on every number here: add new ones under a new version, and never change one.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace keyrail::graph {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::string_view kMagic("\x89KRG\r\n\x1a\n", 8);
inline constexpr uint32_t kFormatVersion = 2;

// The same in every version, so that any release can tell a newer file from a damaged one.
struct [[gnu::packed]] FileHeader {
  char magic[8];
  uint32_t version;
  uint32_t program_checksum;
  uint64_t program_bytes;
  uint64_t file_bytes;
  uint32_t checksum;  // Of the fields above.
};
static_assert(sizeof(FileHeader) == 36);

// The zeros before a block that would otherwise start at this position.
inline uint64_t PaddingAt(uint64_t position) { return -position % 64; }

// How much of a block passes through the host at a time.
inline constexpr uint64_t kChunkBytes = uint64_t{1} << 20;

inline constexpr int kMaxTermDepth = 64;

enum class Code : uint8_t {
  kNone = 0,
  kFalse = 1,
  kTrue = 2,
  kInt = 3,
  kUnsigned = 4,
  kFloat = 5,
  kComplex = 6,
  kString = 7,
  kDType = 8,
  kDevice = 9,
  kOperator = 10,
  kEllipsis = 11,
  kList = 12,
  kSlice = 13,
  kValue = 14,
  kSymbolic = 15,
  kNewValue = 16,
  kTensor = 17,
};

// Takes the next bytes of a file.
using WriteBytes = absl::FunctionRef<void(std::string_view)>;
// Fills the span with the next bytes of a file, or fails.
using ReadBytes = absl::FunctionRef<void(std::span<char>)>;

}  // namespace keyrail::graph
