// For GoogleTests that embed the core. It is started, with the plugins of KEYRAIL_PLUGIN_PATH,
// before the first test.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail::test {

// 1, 2, 3, ... in row-major order, made with no operator.
Tensor Sequence(const SizeVector& shape, KrDType dtype = KR_DTYPE_FLOAT32);
// In row-major order, from any device.
std::vector<double> Elements(const Tensor& tensor);
std::vector<int64_t> Numbers(Sizes sizes);

// "OP: MESSAGE" of the error that `body` throws, which must have that code.
std::string ErrorOf(KrErrorCode code, const std::function<void()>& body);

// A Python slice, which borrows from this.
class Range {
 public:
  Range(KrValue start, KrValue stop, KrValue step = kr_none()) : parts_{start, stop, step} {}
  Range(int64_t start, int64_t stop, int64_t step = 1)
      : Range(kr_int(start), kr_int(stop), kr_int(step)) {}
  operator KrValue() const { return kr_slice(parts_); }

 private:
  KrValue parts_[3];
};

// Registers a lambda as a kernel.
using KernelBody = std::function<void(KrCall&, const KrValue*, KrValue*)>;
KrRegistration RegisterBody(KrKernelDef def, KernelBody body);
KrRegistration RegisterBody(KrRole role, const char* op, const char* target, KernelBody body);

// An object with nothing in it, to own attachments or to be a mode's instance.
Object NewToken();

}  // namespace keyrail::test
