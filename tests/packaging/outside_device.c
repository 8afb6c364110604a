// A device that wheel_test.py compiles as a stranger would: against the installed headers alone.
#include <stdlib.h>
#include <string.h>

#include "keyrail/keyrail.h"

static const KrApi* host;

static KrError* allocate(const KrDevice* device, uint64_t nbytes, void** handle) {
  *handle = malloc(nbytes);
  return *handle ? NULL : host->error_new(KR_ERROR_MEMORY, device->label, NULL);
}

static void release(const KrDevice* device, void* handle, uint64_t nbytes) {
  (void)device;
  (void)nbytes;
  free(handle);
}

static KrError* copy(const KrLocation* to, const KrLocation* from, uint64_t nbytes, void* stream) {
  (void)stream;
  memcpy((char*)to->handle + to->offset, (const char*)from->handle + from->offset, nbytes);
  return NULL;
}

KrError* keyrail_plugin_init(const KrApi* api, KrPlugin* plugin) {
  KrError* error = kr_plugin_begin(api, plugin, "outside");
  if (error) return error;
  host = api;
  const KrDeviceDef device = {
      .size = sizeof device,
      .name = "outside",
      .allocate = allocate,
      .free = release,
      .copy = copy,
  };
  return api->device_define(plugin, &device);
}
