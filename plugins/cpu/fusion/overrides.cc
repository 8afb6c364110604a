#include "plugins/cpu/fusion/overrides.h"

#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {

int CountOwnKernels(const KrOp* op) {
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  int own = 0;
  int generic = 0;
  for (const KrValue& kernel : ItemsOf(*kernels)) {
    const KrValue* fields = kernel.as.items;  // Role, target and plugin.
    if (fields[0].as.i != KR_ROLE_DEVICE) continue;
    generic += fields[1].tag == KR_NONE ? 1 : 0;
    if (!Identical(fields[1], StringValue(kDevice))) continue;
    if (!Identical(fields[2], StringValue(kDevice))) return -1;
    ++own;
  }
  return own == 0 && generic > 1 ? -1 : own;
}

}  // namespace keyrail::cpu
