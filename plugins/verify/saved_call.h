// A call that went wrong, as a graph file that holds its operands and takes no argument.
#pragma once

#include <string>

#include "plugins/verify/program.h"

namespace keyrail::verify {

// Writes the file in a new folder inside `parent`, or inside the system's folder for temporary
// files if that is empty, and gives its path. Only this user can read it.
std::string SaveCall(const Program& program, const Tensors& inputs, const std::string& parent);

}  // namespace keyrail::verify
