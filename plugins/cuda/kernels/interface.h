// What the host and the kernels agree on: the settings for which a kernel is compiled, and the
// parameters with which each family is launched. Pointers are the device's. Strides are in bytes.
#pragma once

#include <cstdint>

namespace keyrail::cuda {

// Each is the name of a struct below. A kernel is `Run<T>(const Family&)`, in that header.
#define KEYRAIL_CUDA_FAMILIES(X) \
  X(Map, map)                    \
  X(Reduce, reduce)              \
  X(Normalize, normalize)        \
  X(Scan, scan)                  \
  X(Gather, indexing)            \
  X(Resolve, indexing)           \
  X(Claim, indexing)             \
  X(Put, indexing)               \
  X(Expand, indexing)            \
  X(Verify, indexing)            \
  X(Range, generate)             \
  X(Draw, generate)

#define KEYRAIL_CUDA_ENUMERATOR(name, header) k##name##Family,
enum Family : uint8_t { KEYRAIL_CUDA_FAMILIES(KEYRAIL_CUDA_ENUMERATOR) kNumFamilies };
#undef KEYRAIL_CUDA_ENUMERATOR

// The ABI's numbers. Its header is beyond NVRTC.
// clang-format off
enum DType : uint8_t {
  kNoDType, kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64,
  kFloat16, kBFloat16, kFloat32, kFloat64, kComplex64, kComplex128,
};

enum Operation : uint8_t {
  // Of Map. Reduce and Scan take kAdd, kMultiply, kMaximum and kMinimum too.
#define KEYRAIL_ROW(Name, ...) k##Name,
#include "libs/pointwise/table.h"
  kEveryFormula,  // Compiles them all and runs none, for a test.
  kMean, kArgMax, kArgMin,
  kSoftmax, kLogSoftmax, kLayerNorm, kRmsNorm,
  kUniform, kNormal, kIntegers,
  kCopy = kPositive,
};
// clang-format on

inline constexpr int kMaxRank = 8;
inline constexpr int kMaxInputs = 3;
inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 256;
inline constexpr int kPackBytes = 16;

// Sixteen bytes, which name one compiled kernel. A family reads only those that concern it.
struct Settings {
  uint8_t family;
  uint8_t compute;  // The DType of T.
  uint8_t operation;
  uint8_t out;
  uint8_t in[kMaxInputs];  // kNoDType for an input that is absent.
  uint8_t rank;
  uint8_t folded_rank;
  uint8_t wide;      // Whether a position may need more than 31 bits.
  uint8_t pack;      // How many neighbouring elements one access moves.
  uint8_t repeated;  // Bit k: input k has one element for a whole pack.
  uint8_t numbers;   // Bit k: input k is a number among the parameters.
  uint8_t truth;     // Whether inputs count only as zero or not.
  uint8_t resumes;   // Whether a Reduce reads an earlier one's positions.
  uint8_t unused;
};

constexpr int SizeOf(uint8_t dtype) {
  switch (dtype) {
    case kBool:
    case kInt8:
    case kUInt8:
      return 1;
    case kInt16:
    case kUInt16:
    case kFloat16:
    case kBFloat16:
      return 2;
    case kInt32:
    case kUInt32:
    case kFloat32:
      return 4;
    default:
      return dtype == kComplex128 ? 16 : 8;
  }
}

// An element, or a pack of them, in registers.
struct alignas(16) Bits {
  uint64_t low;
  uint64_t high;
};

// Nested loops over N operands, from the innermost out.
template <int N>
struct Layout {
  struct Axis {
    uint64_t size;
    // For n below 2^31, n / size is (n + (n * multiplier >> 32)) >> shift.
    uint32_t multiplier;
    uint32_t shift;
    int64_t strides[N];
  };
  Axis axes[kMaxRank];
};

// How the threads of a block form teams, each of which works on one line.
struct Teams {
  uint32_t lanes;   // The threads of a team: a power of two.
  uint32_t across;  // Whether neighbouring threads are in different teams.
};

enum FaultKind : int32_t { kNoFault, kBadIndex, kBadUnsignedIndex, kNegativePower, kFailedCheck };

// In host memory that the device can write. `kind` is written last.
struct Fault {
  uint64_t launch;
  int64_t value;
  int64_t size;
  int32_t axis;
  int32_t kind;
};

// A stream keeps this many faults that no wait has reported. Further ones are dropped.
inline constexpr int kMaxFaults = 64;

struct FaultCounters {
  unsigned long long last_launch;
  uint64_t total;
};

// Where a kernel reports a bad value. Only one thread of a launch gets to.
struct FaultSlot {
  Fault* ring;
  FaultCounters* counters;
  uint64_t launch;  // Counts from 1, on each stream.
};

struct Map {
  Bits numbers[kMaxInputs];
  char* out;
  const char* in[kMaxInputs];
  int64_t count;  // Of packs.
  FaultSlot faults;
  Layout<1 + kMaxInputs> layout;
};

// Each result's terms are cut into `splits` shares, and there is an output for each share.
struct Reduce {
  const char* in;
  const int64_t* earlier_positions;
  char* values;  // Either may be null.
  int64_t* positions;
  int64_t results;
  int64_t terms;  // In packs.
  int64_t share;
  uint32_t splits;
  Teams teams;
  double divisor;
  Layout<1> kept;
  Layout<1> folded;
};

// On a contiguous tensor of shape (lines / inner, length, inner).
struct Normalize {
  const char* in;
  const char* weight;
  const char* bias;
  char* out;
  int64_t lines;
  int64_t length;
  int64_t inner;
  double eps;
  Teams teams;
};

// The same shape. Each line is cut into chunks, which one thread or one warp takes.
struct Scan {
  const char* in;
  char* out;     // If null, each chunk's total goes to `totals`.
  void* totals;  // Otherwise these are the running totals of the chunks.
  int64_t lines;
  int64_t length;
  int64_t out_length;
  int64_t inner;
  int64_t chunk;
  int64_t chunks;
  uint32_t lanes;
};

struct IndexedAxis {
  const char* indices;
  int64_t size;
  int64_t stride;
  int32_t number;
};

struct Gather {
  const char* table;
  char* out;
  int64_t count;
  IndexedAxis axis;
  FaultSlot faults;
  Layout<2> layout;  // The table, less its indexed axis, and the indices.
};

// Adds one axis's part to each point's offset, and sets `*failed` for a bad index.
struct Resolve {
  int64_t* offsets;
  uint64_t* failed;
  int64_t count;
  IndexedAxis axis;
  FaultSlot faults;
  Layout<1> layout;
};

// A hash table from offsets to the last point that has each.
struct Claim {
  const int64_t* offsets;
  uint64_t* slots;  // For each point.
  uint64_t* keys;
  uint64_t* winners;
  uint64_t mask;
  int64_t count;
};

struct Put {
  char* to;
  const char* values;
  const uint64_t* failed;
  int64_t count;
  Claim claim;       // If its count is 0, it has only the offsets.
  Layout<3> layout;  // The destination less its indexed axes, the values, and the point's number.
};

// out[j] = i / divisor % modulus, for the first i whose running count `ends[i]` exceeds j.
struct Expand {
  const int64_t* ends;
  int64_t* out;
  int64_t length;
  int64_t count;
  int64_t divisor;
  int64_t modulus;
};

// A fault holds the bits of the value, and the number of the check in place of an axis.
struct Verify {
  const char* condition;
  const char* values;  // May be null.
  int64_t count;
  int32_t check;
  FaultSlot faults;
};

struct Range {
  Bits start;
  Bits step;
  char* out;
  int64_t count;
};

struct Draw {
  Bits first;  // The distribution's two parameters, as T.
  Bits second;
  const uint64_t* state;
  char* out;
  int64_t count;
};

}  // namespace keyrail::cuda
