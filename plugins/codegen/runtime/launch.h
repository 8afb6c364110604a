// Launching a function of plugins/codegen/kernels. Its parameters are given by name:
//
//   template <typename T>
//   void Scale(int64_t group, global char* x, int dtype, int64_t count, T factor) { ... }
//
//   Launch(queue, "Scale", {ComputeType(dtype)}, /*work=*/x->numel)
//       .Buffer("x", x).DType("dtype", dtype).Number("count", x->numel)
//       .Element("factor", kr_float(2), ComputeType(dtype))
//       .RunThreads(x->numel);
//
// Template arguments always choose the kernel. *Hints* choose it too if the work is large, so that
// the compiler can fold them; otherwise they are numbers, and one general kernel serves all small
// calls. Both kernels have to give the same bits. Sizes are numbers, so any size fits a kernel.
#pragma once

#include <span>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/tensor.h"
#include "libs/strided/nest.h"
#include "plugins/codegen/kernels/interface.h"
#include "plugins/codegen/runtime/call.h"
#include "plugins/codegen/runtime/faults.h"
#include "plugins/codegen/runtime/target.h"

namespace keyrail::codegen {

using strided::CeilDiv;
using strided::Nest;

static_assert(+kBool == KR_DTYPE_BOOL && +kUInt8 == KR_DTYPE_UINT8 &&
              +kFloat16 == KR_DTYPE_FLOAT16 && +kFloat8E5M2 == KR_DTYPE_FLOAT8_E5M2);

// The type in which a kernel computes on a dtype: one of at least 32 bits.
constexpr Type ComputeType(KrDType dtype) {
  if (ItemSize(dtype) >= 4) return {dtype};
  if (IsInexact(dtype)) return {KR_DTYPE_FLOAT32};
  return {KindOf(dtype) == Kind::kSigned ? KR_DTYPE_INT32 : KR_DTYPE_UINT32};
}

// Work that is always specialized.
inline constexpr int64_t kLargeWork = INT64_MAX;

// The most buffers and numbers of a launch: the 1,024 bytes that OpenCL promises.
inline constexpr size_t kMostLaunchWords = 128;

// The stream of a device on which launches go.
class Queue {
 public:
  Queue(const KrDevice* device, void* stream) : target_(&Target::Of(device)), stream_(stream) {}
  explicit Queue(const KrCall& call) : Queue(call.device, call.stream) {}

  Target& target() const { return *target_; }
  const Dialect& dialect() const { return target_->dialect(); }
  void* stream() const { return stream_; }
  bool Specializes(int64_t work) const { return work >= target_->specializing_work(); }

  // It may be dropped at once, since only later work on this stream can reuse its memory.
  Tensor Scratch(KrDType dtype, int64_t count) const {
    return NewTensor(target_->device(), MakeLayout(dtype, SizeVector{count}));
  }
  // Declines the call if the device cannot compute with the dtype.
  void Require(KrDType dtype) const;

 private:
  Target* target_;
  void* stream_;
};

// A place in the device's memory. With no tensor, or an empty one, it must not be touched.
struct Place {
  Place() = default;
  // `offset` bytes after the first element. Declines the call if that is not aligned.
  Place(const KrTensor* tensor, int64_t offset = 0);
  Place(const Tensor& tensor, int64_t offset = 0) : Place(tensor.get(), offset) {}

  bool operator==(const Place&) const = default;

  void* handle = nullptr;
  int64_t offset = 0;
  uint64_t alignment_bits = 0;  // Its address is a multiple of what this is, up to kPackBytes.
};

// Each name has to be a literal.
class Launch {
 public:
  // `work` counts elements, or the like.
  Launch(const Queue& queue, const char* function,
         std::initializer_list<TemplateArgument> arguments, int64_t work);

  // More text of the kernel language, which hides built-in definitions. It has to outlive this.
  Launch& Define(std::string_view definitions);
  // `kThreads`, if a group should have fewer threads than the dialect allows.
  Launch& Threads(int threads);

  // For a `global` pointer of any type, or an array of them.
  Launch& Buffer(const char* name, Place place);
  Launch& Buffers(const char* name, std::span<const Place> places);
  // For an integer, or a `const int64_t*`.
  Launch& Number(const char* name, int64_t number);
  Launch& Numbers(const char* name, std::span<const int64_t> numbers);
  Launch& Hint(const char* name, int64_t number);
  Launch& Hints(const char* name, std::span<const int64_t> numbers);
  // A hint, after `Queue::Require`. With no tensor it is kNoDType.
  Launch& DType(const char* name, KrDType dtype);
  Launch& DType(const char* name, const KrTensor* tensor);
  // For a parameter of that type.
  Launch& Element(const char* name, const KrValue& number, Type type);
  // For a `local` pointer: memory that a group shares. At most 16 KiB in all.
  Launch& Shared(const char* name, int nbytes);
  // For a `Fault`. With no function, the kernel must not report one. A launch may have one check.
  Launch& Check(const char* name, Describe describe);

  // For `Loops` over the first `operands` of a coalesced nest. Declines the call beyond kMaxRank.
  template <int N>
  Launch& Loops(const char* name, const Nest<N>& nest, int operands = N) {
    int64_t* axis = AddLoops(name, nest.rank(), nest.count(), operands);
    for (int i = nest.rank() - 1; i >= 0; --i, axis += 2 + operands) {
      axis[0] = nest[i].size;
      axis[1] = i > 0 ? DividingWord(nest[i].size) : 0;
      std::copy_n(nest[i].strides.begin(), operands, axis + 2);
    }
    return *this;
  }

  // The same, but one kernel serves every rank. It suits loops that each group steps through once.
  template <int N>
  Launch& AnyLoops(const char* name, const Nest<N>& nest) {
    const bool was_specialized = std::exchange(call_.is_specialized, false);
    Loops(name, nest).call_.is_specialized = was_specialized;
    return *this;
  }

  // Whether the parameters fit in a launch. If not, running declines the call.
  bool Fits() const;
  void Run(int64_t groups);
  // With enough groups for that many threads.
  void RunThreads(int64_t count) { Run(CeilDiv(count, call_.threads)); }

 private:
  Launch& Add(const char* name, Parameter::Kind kind, bool is_array, size_t count, int detail = 0);
  int64_t* AddLoops(const char* name, int rank, int64_t count, int operands);
  static int64_t DividingWord(int64_t size);
  Target::Kernel FindKernel() const;

  Queue queue_;
  KernelCall call_;
  Describe describe_;
  size_t fault_buffer_ = 0;
  size_t fault_number_ = 0;
};

}  // namespace keyrail::codegen
