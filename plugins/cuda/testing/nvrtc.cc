// A stand-in for NVRTC. It compiles for the host.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <algorithm>
#include <atomic>
#include <fstream>
#include <string>

#include "plugins/cuda/testing/host_compiler.h"
#include "plugins/cuda/testing/machine.h"

struct _nvrtcProgram {
  std::string source;
  std::string target;
  std::string image;
  std::string log;
};

namespace {

constexpr int kCapabilities[] = {75, 80, 90};
std::atomic<int> recorded = 0;

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 0;
  *minor = 0;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "an NVRTC error"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(kCapabilities);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* capabilities) {
  std::ranges::copy(kCapabilities, capabilities);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int /*num_headers*/, const char* const* /*headers*/,
                               const char* const* /*header_names*/) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int num_options, const char* const* options) {
  program->log = "the stand-in's log";
  {
    KEYRAIL_ENTER(nvrtcResult);
  }
  const std::string_view last = options[num_options - 1];
  program->target = last.substr(last.find("--gpu-architecture=") == 0 ? last.find('=') + 1 : 0);
  std::string library;
  if (const char* folder = keyrail::stand_in::RecordingFolder()) {
    std::ofstream file(std::string(folder) + "/" + std::to_string(++recorded) + ".cu");
    file << "//";
    for (int i = 0; i + 1 < num_options; ++i) file << " " << options[i];
    file << "\n" << program->source;
  } else {
    library = keyrail::stand_in::CompileForHost(program->source, program->log);
    if (library.empty()) return NVRTC_ERROR_COMPILATION;
  }
  program->image = program->target + " " + std::to_string(library.size()) + "\n" + library;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::copy_n(program->log.c_str(), program->log.size() + 1, log);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  *size = program->image.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) {
  std::copy_n(program->image.c_str(), program->image.size() + 1, ptx);
  return NVRTC_SUCCESS;
}

// A virtual architecture has no machine code.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->target.starts_with("sm_") ? program->image.size() + 1 : 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  return program->target.starts_with("sm_") ? nvrtcGetPTX(program, cubin) : NVRTC_SUCCESS;
}
