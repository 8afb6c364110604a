// The two libraries on which every kernel here is built, under their short names.
#pragma once

#include "libs/loops/loops.h"
#include "libs/pointwise/operators.h"
#include "libs/threads/thread_pool.h"

namespace keyrail::cpu {

using namespace keyrail::loops;
using namespace keyrail::threads;

}  // namespace keyrail::cpu
