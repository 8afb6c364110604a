// OpenCL C as a dialect for generated kernels.
#pragma once

#include "keyrail/codegen.h"

namespace keyrail::opencl {

KrCodegenDef DefineCompiler();

}  // namespace keyrail::opencl
