// A call of a kernel, as a Launch records it and as its source is written from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "keyrail/base.h"

namespace keyrail::codegen {

struct Dialect;

// The type of the kernel language that holds a dtype exactly, such as `float` or `int8_t`. There is
// none for the half and float8 types.
struct Type {
  KrDType dtype;
};

std::string TypeName(KrDType dtype);

struct TemplateArgument {
  TemplateArgument(Type type) : value(type.dtype), is_type(1) {}
  TemplateArgument(int64_t number) : value(static_cast<int32_t>(number)) {}

  int32_t value;
  int32_t is_type = 0;
};

// It has no padding, since its bytes are a part of the kernel's key.
struct Parameter {
  enum class Kind : uint8_t {
    kBuffer,    // Takes a buffer, and its offset from the numbers.
    kNumber,    // Takes one of the numbers.
    kConstant,  // Takes one of the constants.
    kElement,   // Takes two numbers, the bits of a value of the dtype `detail`.
    kLoops,     // Takes its rank, whether it is wide, and then `count` numbers. See `detail`.
    kFault,     // Takes a buffer, its offset and a ticket.
    kShared,    // Has `count` bytes.
  };

  const char* name;
  Kind kind;
  uint8_t is_array;  // Then it has `count` of its kind.
  int16_t detail;    // For kLoops, whether the first two come from the constants.
  int32_t count;
};

struct KernelCall {
  const char* function;
  int threads;
  bool is_specialized;
  std::string_view definitions;
  absl::InlinedVector<TemplateArgument, 8> arguments;
  absl::InlinedVector<Parameter, 24> parameters;
  absl::InlinedVector<int64_t, 32> constants;
  // Only how many there are of these two matters to the source.
  absl::InlinedVector<void*, 16> buffers;
  absl::InlinedVector<int64_t, 128> numbers;
};

// Empty if the kernel needs float64, and the dialect lacks it.
std::string WriteSource(const KernelCall& call, const Dialect& dialect);

}  // namespace keyrail::codegen
