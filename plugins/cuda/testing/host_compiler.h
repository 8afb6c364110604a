// Makes CUDA C++ run on the host, by way of the host's C++ compiler.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace keyrail::stand_in {

// Gives a shared library's bytes, or else the empty string and the compiler's log. The compiler is
// the one that STAND_IN_COMPILER names, or `c++`.
std::string CompileForHost(const std::string& source, std::string& log);

// Such a library, loaded.
class HostKernel {
 public:
  explicit HostKernel(std::string_view library);
  HostKernel(const HostKernel&) = delete;
  HostKernel& operator=(const HostKernel&) = delete;
  ~HostKernel();

  uint32_t most_threads() const;
  // It copies the parameters, as a launch does. The result runs the whole grid.
  std::function<void()> Bind(void* const* parameters, uint32_t blocks, uint32_t threads) const;

 private:
  void* handle_;
};

}  // namespace keyrail::stand_in
