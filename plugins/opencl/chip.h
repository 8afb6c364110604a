// The OpenCL devices that Keyrail can use.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "plugins/opencl/loader.h"

namespace keyrail::opencl {

// Immortal.
class Chip {
 public:
  // Finds them all, with processors last, and counts them. Fails with the reason if there is none.
  static int FindAll();
  static Chip& Of(const KrDevice* device);

  // The devices of one driver share a context, so that they can copy to each other.
  struct Platform {
    std::vector<cl_device_id> devices;
    std::mutex mutex;
    cl_context context = nullptr;
  };

  Chip(cl_device_id id, std::shared_ptr<Platform> platform)
      : id_(id), platform_(std::move(platform)) {}

  cl_device_id id() const { return id_; }
  // These two are made on first use.
  cl_context context() const;
  cl_command_queue allocating_queue();  // It holds no work that takes time.

  std::string Text(cl_device_info what) const;
  template <typename T>
  T Info(cl_device_info what) const {
    T value = {};
    KEYRAIL_CL(clGetDeviceInfo, id_, what, sizeof(value), &value, nullptr);
    return value;
  }
  bool is_processor() const {
    return (Info<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
  }
  bool HasExtension(const char* name) const {
    return Text(CL_DEVICE_EXTENSIONS).find(name) != std::string::npos;
  }

 private:
  // Empty if it can be used.
  std::string WhyUnfit() const;

  cl_device_id id_;
  std::shared_ptr<Platform> platform_;
  cl_command_queue allocating_queue_ = nullptr;  // Under the platform's lock.
};

}  // namespace keyrail::opencl
