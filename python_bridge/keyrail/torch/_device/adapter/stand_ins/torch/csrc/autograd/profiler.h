// All that c10d/reducer_timer.hpp needs of PyTorch's header of this name, which is slow to compile.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Registry.h>
