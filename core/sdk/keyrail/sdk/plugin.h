// Writing a plugin in C++.
//
//   void Scale(KrCall& call, const KrValue* args, KrValue* results) { ... }
//
//   KEYRAIL_PLUGIN("demo", registrar) {
//     registrar.DeviceKernel("scale", "cpu", /*num_args=*/2, kKernel<Scale>);
//   }
#pragma once

#include "keyrail/sdk/call.h"

namespace keyrail {

// A KrKernel from a function `void(KrCall&, const KrValue* args, KrValue* results)` that may throw.
template <auto Function>
inline constexpr KrKernel kKernel = +[](KrCall* call, const KrValue* args, KrValue* results) {
  return Protect([&] { Function(*call, args, results); });
};

// Registers for a plugin, or for a program if there is none.
class Registrar {
 public:
  explicit Registrar(KrPlugin* plugin = nullptr) : plugin_(plugin) {}

  KrRegistration Define(const char* schema, const char* doc = nullptr, uint64_t tags = 0,
                        uint32_t derive = 0) const {
    const KrOpDef def = {sizeof(def), schema, doc, tags, derive, 0};
    KrRegistration undo = 0;
    Check(api->op_define(plugin_, &def, &undo));
    return undo;
  }

  KrRegistration Register(KrKernelDef def) const {
    def.size = sizeof(def);
    def.abi_version = KR_ABI_VERSION;
    KrRegistration undo = 0;
    Check(api->kernel_register(plugin_, &def, &undo));
    return undo;
  }

  KrRegistration Register(KrRole role, const char* op, const char* target, KrKernel kernel,
                          void* data = nullptr) const {
    return Register({0, op, target, role, 0, KR_ALL_ARGS, 0, 0, kernel, data, nullptr, 0});
  }

  KrRegistration DeviceKernel(const char* op, const char* device, int num_args, KrKernel kernel,
                              uint32_t flags = 0, uint64_t dtypes = 0, void* data = nullptr) const {
    return Register(
        {0, op, device, KR_ROLE_DEVICE, flags, num_args, 0, dtypes, kernel, data, nullptr, 0});
  }

  // A named function: `Service("demo::count(Object counter) -> int", kKernel<Count>)`.
  void Service(const char* schema, KrKernel kernel, const char* doc = nullptr) const {
    Define(schema, doc, KR_OP_SERVICE);
    Register(KR_ROLE_DECOMPOSITION, NameIn(schema).c_str(), nullptr, kernel);
  }

  // Defines a key whose handler, unless null, sees every operator.
  const KrKey* Mode(const char* name, const char* before, const char* after, KrKernel handler,
                    uint32_t flags = 0) const {
    const KrKeyDef def = {sizeof(def), name, before, after, flags, 0};
    Check(api->key_define(plugin_, &def));
    if (handler != nullptr) Register(KR_ROLE_MODE, nullptr, name, handler);
    return GetKey(name);
  }

  void Device(KrDeviceDef def) const {
    def.size = sizeof(def);
    Check(api->device_define(plugin_, &def));
  }

  void Attribute(const char* op, const char* name, const KrValue& value) const {
    Check(api->attribute_set(plugin_, op, name, &value, nullptr));
  }

  static std::string NameIn(std::string_view schema) {
    return std::string(schema.substr(0, schema.find('(')));
  }

 private:
  KrPlugin* plugin_;
};

}  // namespace keyrail

// Defines the plugin's entry point. The block that follows it registers, and may throw.
#define KEYRAIL_PLUGIN(name, registrar)                                              \
  static void KeyrailRegister(const ::keyrail::Registrar&(registrar));               \
  KR_EXPORT KrError* keyrail_plugin_init(const KrApi* host, KrPlugin* self) {        \
    if (KrError* error = kr_plugin_begin(host, self, name)) return error;            \
    ::keyrail::api = host;                                                           \
    return ::keyrail::Protect([&] { KeyrailRegister(::keyrail::Registrar(self)); }); \
  }                                                                                  \
  static void KeyrailRegister(const ::keyrail::Registrar&(registrar))
