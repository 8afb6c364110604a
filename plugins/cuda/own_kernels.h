// The operators that NVIDIA's libraries compute. What they decline goes to a generated kernel.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "keyrail/sdk/tensor.h"
#include "plugins/cuda/stream.h"

namespace keyrail::cuda {

// Each is in the file of its name.
void RegisterConvolutions(const Registrar& registrar);
void RegisterProducts(const Registrar& registrar);

// The device's address of the first element. The host never follows it.
inline char* AddressOf(const KrTensor* tensor) {
  void* address = kr_tensor_data(tensor);
  if (reinterpret_cast<uintptr_t>(address) % tensor->itemsize != 0) {
    Fail(KR_ERROR_DECLINED, "cuda needs ", DTypeName(DTypeOf(tensor)),
         " aligned to its whole size");
  }
  return static_cast<char*>(address);
}

}  // namespace keyrail::cuda
