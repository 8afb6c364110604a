// A plugin that was built against the headers of a later Keyrail.

#include "keyrail/keyrail.h"

KrError* keyrail_plugin_init(const KrApi* api, KrPlugin* plugin) {
  return api->plugin_begin(plugin, "newer_abi", KR_ABI_VERSION + 1);
}
