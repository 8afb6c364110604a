// Gives one kind of device its generated kernels.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "plugins/codegen/runtime/backend.h"

namespace keyrail::codegen {

class Operators {
 public:
  Operators(KrPlugin* plugin, const Backend& backend) : registrar_(plugin), backend_(backend) {}

  // As `Registrar::DeviceKernel`. With `takes_float8` it gets those beside the device's dtypes.
  void Add(const char* op, int num_args, KrKernel kernel, uint32_t flags = 0,
           const void* data = nullptr, bool takes_float8 = false) const {
    const uint64_t own = backend_.driver.dtypes != 0 ? backend_.driver.dtypes : kArithmeticDTypes;
    registrar_.DeviceKernel(
        op, backend_.name.c_str(), num_args, kernel, flags | KR_KERNEL_TRIED_LAST,
        takes_float8 ? own | kFloat8DTypes : own & kArithmeticDTypes, const_cast<void*>(data));
    NoteGenerated(op);
  }

 private:
  static void NoteGenerated(const char* op);

  Registrar registrar_;
  const Backend& backend_;
};

// Whether the device has a kernel for the operator besides any generated one. That kernel always
// wins, so no part may take its place.
bool HasOwnKernel(const KrOp* op, const KrDevice* device);

}  // namespace keyrail::codegen
