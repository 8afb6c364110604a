#include "plugins/codegen/runtime/operators.h"

#include <mutex>
#include <set>

#include "absl/base/no_destructor.h"
#include "keyrail/sdk/call.h"

namespace keyrail::codegen {
namespace {

constinit std::mutex generated_names_mutex;

// Every device has kernels for the same ones.
std::set<std::string, std::less<>>& GeneratedNames() {
  static absl::NoDestructor<std::set<std::string, std::less<>>> names;
  return *names;
}

}  // namespace

void Operators::NoteGenerated(const char* op) {
  const std::lock_guard lock(generated_names_mutex);
  GeneratedNames().emplace(op);
}

bool HasOwnKernel(const KrOp* op, const KrDevice* device) {
  Value kernels;
  Check(api->op_kernels(op, kernels.Out()));
  const auto count = std::ranges::count_if(ItemsOf(*kernels), [&](const KrValue& kernel) {
    const KrValue* fields = kernel.as.items;
    return fields[0].as.i == KR_ROLE_DEVICE && fields[1].tag == KR_STRING &&
           StringOf(fields[1]) == device->type;
  });
  const std::lock_guard lock(generated_names_mutex);
  return count > (GeneratedNames().contains(op->name) ? 1 : 0);
}

}  // namespace keyrail::codegen
