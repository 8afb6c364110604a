#pragma once

#include "plugins/cpu/fusion/program.h"

namespace keyrail::cpu {

// Turns a group's stages into the instructions for one tile.
Program Assemble(const fusion::Group& group, Methods methods, Tiles tiles);

}  // namespace keyrail::cpu
