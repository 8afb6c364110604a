// Finding and loading plugins.
#pragma once

#include <string>

#include "keyrail/keyrail.h"

namespace keyrail::core {

// A refusal is recorded in the result, not thrown.
const KrPluginInfo& TryPlugin(const std::string& path);
void TryDefaultPlugins();
const KrPluginInfo* PluginAt(int32_t index);
// For the end of a message that says that something is missing. Empty if nothing was refused.
std::string LatestRefusal();
void BeginPlugin(KrPlugin* plugin, const char* name, uint64_t abi_version);

}  // namespace keyrail::core
