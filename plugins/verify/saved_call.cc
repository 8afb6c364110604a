#include "plugins/verify/saved_call.h"

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "libs/contracts/keys.h"

namespace keyrail::verify {
namespace {

namespace fs = std::filesystem;

// Puts the program's own modes aside, so that a trace that it is making does not see ours.
class FreshContext {
 public:
  FreshContext() {
    Check(api->context_capture(outer_.Out()));
    Check(api->context_restore(nullptr));
  }
  FreshContext(const FreshContext&) = delete;
  FreshContext& operator=(const FreshContext&) = delete;
  ~FreshContext() { api->error_free(api->context_restore(outer_.get())); }

 private:
  Object outer_;
};

// On fake tensors, so that nothing is written, and a call that the CPU rejects is recorded too.
Value Trace(const Program& program, const Tensors& inputs) {
  const Value mode = "fake::new_mode"_op.Invoke(true);
  const ModeScope twins(keys::kFakeTwins.get(), mode->as.object);
  const ModeScope fake(keys::kFake.get(), mode->as.object);
  const Value trace = "proxy::new_trace"_op.Invoke(kr_list(nullptr, 0));
  {
    const ModeScope tracing(keys::kProxy.get(), trace->as.object);
    Tensors outputs = program.Run(inputs, Program::CallPlainly);
    std::erase_if(outputs, [](const Tensor& output) { return !output; });
    "proxy::set_outputs"_op.Invoke(
        trace, Value::List(outputs.size(), [&](size_t i) { return outputs[i]; }));
  }
  return "proxy::finish"_op.Invoke(trace);
}

}  // namespace

std::string SaveCall(const Program& program, const Tensors& inputs, const std::string& parent) {
  const FreshContext fresh;
  Value graph = Trace(program, inputs);
  // Only then is a compiler told again that it may round.
  if (program.may_round()) graph = "proxy::optimize"_op.Invoke(graph);

  const fs::path place =
      fs::absolute(parent.empty() ? fs::temp_directory_path() : fs::path(parent));
  fs::create_directories(place);
  std::string folder = place / "keyrail-verify-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), place.native());
  }
  std::string path = folder + "/call.krg";
  try {
    "proxy::save"_op.Invoke(graph, path.c_str());
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove(folder, ignored);
    throw;
  }
  return path;
}

}  // namespace keyrail::verify
