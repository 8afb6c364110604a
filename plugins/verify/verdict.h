// Whether a device's answer is the CPU's, as far as rounding lets anybody tell.
#pragma once

#include <string>

#include "plugins/verify/program.h"

namespace keyrail::verify {

struct Verdict {
  enum class Kind : uint8_t { kAgrees, kDisagrees, kUnknown };

  Kind kind;
  std::string difference;  // The first, if it disagrees.
};

// All three are snapshots: of the inputs before and after the device's work, and of its outputs.
Verdict Judge(const Program& program, const Tensors& before, const Tensors& after,
              const Tensors& outputs);

}  // namespace keyrail::verify
