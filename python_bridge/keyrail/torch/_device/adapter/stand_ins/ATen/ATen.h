// All that c10d/Work.hpp needs of PyTorch's header of this name. The real one declares every
// operator, which is slow to compile.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
