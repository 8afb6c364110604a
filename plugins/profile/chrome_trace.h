// A timeline in the JSON of Chrome's trace events, which Perfetto opens.
#pragma once

#include <string>

#include "plugins/profile/timeline.h"

namespace keyrail::profile {

std::string ChromeTrace(const Timeline& timeline);

}  // namespace keyrail::profile
