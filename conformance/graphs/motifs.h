// Random programs, made of the motifs that compilers fuse.
#pragma once

#include "conformance/graphs/program.h"

namespace keyrail::conformance {

// It depends on nothing but its arguments. The first 20 numbers start with each kind of motif,
// both in small sizes and in large ones.
Program RandomProgram(uint64_t seed, int number);

}  // namespace keyrail::conformance
