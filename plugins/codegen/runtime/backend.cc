#include "plugins/codegen/runtime/backend.h"

#include "plugins/codegen/runtime/growing_list.h"

namespace keyrail::codegen {
namespace {

// Plugins register one at a time.
constinit GrowingList<Backend> backends;

}  // namespace

const Backend& AddBackend(Backend backend) { return backends.Add(std::move(backend)); }

const Backend& BackendOf(const KrDevice* device) {
  return *backends.Find([&](const Backend& backend) { return backend.name == device->type; });
}

}  // namespace keyrail::codegen
