// A kind of device that has generated kernels, as its plugin described it.
#pragma once

#include <string>

#include "keyrail/codegen.h"

namespace keyrail::codegen {

// Immortal.
struct Backend {
  std::string name;
  KrDeviceDef driver;  // The plugin's own functions, which know nothing of faults.
  KrCodegenDef compiler;

  bool is_async() const { return driver.stream_create != nullptr; }
};

// It hides any earlier one of its name, whose plugin must have been refused.
const Backend& AddBackend(Backend backend);
const Backend& BackendOf(const KrDevice* device);

}  // namespace keyrail::codegen
