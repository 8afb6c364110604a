#pragma once

#include <span>
#include <vector>

#include "libs/loops/chain.h"

namespace keyrail::cpu {

// The same steps, but with each product that is only added made in the step that adds it. That
// spares saving a block, and keeps the processor's adders and multipliers busy together.
std::vector<loops::ChainStep> ShortenChain(std::span<const loops::ChainStep> steps);

}  // namespace keyrail::cpu
