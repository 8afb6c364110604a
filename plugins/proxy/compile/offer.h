// Shows a graph to the compilers of its devices, and checks what they take.
#pragma once

#include <deque>

#include "plugins/proxy/compile/part.h"
#include "plugins/proxy/compile/specimen.h"

namespace keyrail::proxy {

// In the order in which they were taken. No result has a donor yet.
std::deque<Part> OfferToDevices(Specimen& specimen);

}  // namespace keyrail::proxy
