#include "plugins/cuda/dnn.h"

#include "plugins/cuda/cudnn_api.h"

namespace keyrail::cuda {
namespace {

constexpr int kCudnnMajors[] = {9};
constexpr size_t kMostPlans = 1024;
constexpr size_t kMostWorkspaceBytes = size_t{1} << 30;

// clang-format off
#define KEYRAIL_CUDNN_ENTRIES(X)                                                                   \
  X(cudnnGetCudartVersion) X(cudnnGetErrorString) X(cudnnCreate) X(cudnnSetStream)                 \
  X(cudnnCreateTensorDescriptor) X(cudnnDestroyTensorDescriptor) X(cudnnSetTensorNdDescriptor)     \
  X(cudnnCreateFilterDescriptor) X(cudnnDestroyFilterDescriptor) X(cudnnSetFilterNdDescriptor)     \
  X(cudnnCreateConvolutionDescriptor) X(cudnnDestroyConvolutionDescriptor)                         \
  X(cudnnSetConvolutionNdDescriptor) X(cudnnSetConvolutionGroupCount)                              \
  X(cudnnSetConvolutionMathType) X(cudnnGetConvolutionForwardWorkspaceSize)                        \
  X(cudnnConvolutionForward) X(cudnnGetConvolutionBackwardDataWorkspaceSize)                       \
  X(cudnnConvolutionBackwardData) X(cudnnGetConvolutionBackwardFilterWorkspaceSize)                \
  X(cudnnConvolutionBackwardFilter)
// clang-format on

struct Cudnn {
  KEYRAIL_CUDNN_ENTRIES(KEYRAIL_DECLARE_ENTRY)
};

const std::optional<Cudnn>& TheCudnn() {
  static const std::optional<Cudnn> entries = []() -> std::optional<Cudnn> {
    const std::optional<Library> opened = Library::Open(kCudnn, kCudnnMajors);
    if (!opened) return std::nullopt;
    const Library& library = *opened;
    Cudnn table{};
    KEYRAIL_CUDNN_ENTRIES(KEYRAIL_BIND_ENTRY)
    // The builds for CUDA 12 and 13 have the same name.
    const auto major = static_cast<int>(table.cudnnGetCudartVersion() / 1000);
    if (major > DriverVersion() / 1000) return std::nullopt;
    // It opens cuBLASLt by name, and ends the process if that fails.
    if (!Library::Open({"cublasLt", "libcublasLt.so", kCublas.variable}, {&major, 1})) {
      return std::nullopt;
    }
    return table;
  }();
  return entries;
}

bool IsRefusal(int status) {
  return status >= cudnn::kBadParameter && status < cudnn::kInternalError;
}

void CheckCudnn(int status) {
  if (status == cudnn::kSuccess) return;
  const bool is_full =
      status == cudnn::kHostAllocationFailed || status == cudnn::kDeviceAllocationFailed;
  Fail(IsRefusal(status) ? KR_ERROR_DECLINED
       : is_full         ? KR_ERROR_MEMORY
                         : KR_ERROR_DEVICE,
       "cuDNN failed with ", TheCudnn()->cudnnGetErrorString(status));
}

using Descriptor = std::shared_ptr<void>;

Descriptor NewDescriptor(int (*create)(void**), int (*destroy)(void*)) {
  void* descriptor = nullptr;
  CheckCudnn(create(&descriptor));
  return {descriptor, destroy};
}

int DataTypeOf(KrDType dtype) {
  constexpr int kTypes[] = {cudnn::kHalf, cudnn::kBFloat16, cudnn::kFloat, cudnn::kDouble};
  return kTypes[dtype - KR_DTYPE_FLOAT16];
}

Descriptor DescribeTensor(const Convolution& c, Convolution::Role role) {
  const Cudnn& dnn = *TheCudnn();
  const std::vector<int>& shape = c.shapes[role];
  const auto rank = static_cast<int>(shape.size());
  if (role == Convolution::kWeight) {
    Descriptor filter =
        NewDescriptor(dnn.cudnnCreateFilterDescriptor, dnn.cudnnDestroyFilterDescriptor);
    CheckCudnn(dnn.cudnnSetFilterNdDescriptor(filter.get(), DataTypeOf(c.dtype),
                                              cudnn::kChannelsFirst, rank, shape.data()));
    return filter;
  }
  std::vector<int> strides(rank, 1);
  for (int i = rank - 1; i > 0; --i) strides[i - 1] = strides[i] * shape[i];
  Descriptor tensor =
      NewDescriptor(dnn.cudnnCreateTensorDescriptor, dnn.cudnnDestroyTensorDescriptor);
  CheckCudnn(dnn.cudnnSetTensorNdDescriptor(tensor.get(), DataTypeOf(c.dtype), rank, shape.data(),
                                            strides.data()));
  return tensor;
}

// Half types add up in float32.
Descriptor DescribeWindows(const Convolution& c) {
  const Cudnn& dnn = *TheCudnn();
  const bool is_wide = c.dtype == KR_DTYPE_FLOAT64;
  const int math = c.dtype == KR_DTYPE_FLOAT32 ? cudnn::kFmaMath
                   : is_wide                   ? cudnn::kDefaultMath
                                               : cudnn::kTensorOpMath;
  Descriptor windows =
      NewDescriptor(dnn.cudnnCreateConvolutionDescriptor, dnn.cudnnDestroyConvolutionDescriptor);
  CheckCudnn(dnn.cudnnSetConvolutionNdDescriptor(
      windows.get(), static_cast<int>(c.padding.size()), c.padding.data(), c.strides.data(),
      c.dilations.data(), cudnn::kCrossCorrelation, is_wide ? cudnn::kDouble : cudnn::kFloat));
  CheckCudnn(dnn.cudnnSetConvolutionGroupCount(windows.get(), c.groups));
  CheckCudnn(dnn.cudnnSetConvolutionMathType(windows.get(), math));
  return windows;
}

struct Direction {
  Convolution::Role first;
  Convolution::Role second;
  CudnnWorkspaceSize* workspace_size;
  CudnnConvolve* convolve;
  std::vector<int> algorithms;  // The fastest is first.
};

Direction DirectionTo(Convolution::Role result) {
  using enum Convolution::Role;
  const Cudnn& dnn = *TheCudnn();
  if (result == kOutput) {
    return {kImage,
            kWeight,
            dnn.cudnnGetConvolutionForwardWorkspaceSize,
            dnn.cudnnConvolutionForward,
            {cudnn::kForwardPrecomputedGemm, cudnn::kForwardImplicitGemm}};
  }
  if (result == kImage) {
    return {kWeight,
            kOutput,
            dnn.cudnnGetConvolutionBackwardDataWorkspaceSize,
            dnn.cudnnConvolutionBackwardData,
            {cudnn::kBackwardDeterministic}};
  }
  return {kImage,
          kOutput,
          dnn.cudnnGetConvolutionBackwardFilterWorkspaceSize,
          dnn.cudnnConvolutionBackwardFilter,
          {cudnn::kBackwardDeterministic}};
}

std::vector<int64_t> ProblemOf(const Convolution& c) {
  std::vector<int64_t> words = {LibraryCall::kConvolution, c.result, c.dtype, c.groups};
  for (const std::vector<int>* list :
       {&c.shapes[0], &c.shapes[1], &c.shapes[2], &c.padding, &c.strides, &c.dilations}) {
    words.insert(words.end(), list->begin(), list->end());
  }
  return words;
}

}  // namespace

struct Dnn::Plan {
  std::vector<int64_t> problem;
  Convolution::Role result;
  bool is_wide;
  Direction direction;
  std::array<Descriptor, 3> tensors;
  Descriptor windows;
  int algorithm = 0;
  size_t workspace_bytes = 0;
};

std::unique_ptr<Dnn> Dnn::Start(Gpu& /*gpu*/) {
  if (!TheCudnn()) return nullptr;
  auto dnn = std::make_unique<Dnn>();
  const int status = TheCudnn()->cudnnCreate(&dnn->handle_);
  // The general internal error is also how it reports a full GPU.
  if (status == cudnn::kInternalError) {
    Fail(KR_ERROR_MEMORY, "cudnnCreate failed with CUDNN_STATUS_INTERNAL_ERROR: the GPU's memory ",
         "may be full. Set ", kCudnn.variable, " to `none` to do without cuDNN");
  }
  // An installation that is broken, or not for this GPU, must not stop convolutions.
  if (status != cudnn::kSuccess && status < cudnn::kInternalError) return nullptr;
  CheckCudnn(status);
  return dnn;
}

std::shared_ptr<const Dnn::Plan> Dnn::PlanFor(const Convolution& convolution) {
  const std::vector<int64_t> problem = ProblemOf(convolution);
  const std::lock_guard lock(mutex_);
  auto found = plans_.find(problem);
  if (found == plans_.end()) {
    api->yield();
    if (plans_.size() == kMostPlans) plans_.clear();
    found = plans_.emplace(problem, MakePlan(convolution, problem)).first;
  }
  if (found->second == nullptr) Fail(KR_ERROR_DECLINED, "cuDNN has no algorithm for it");
  return found->second;
}

// The choice depends on the problem alone, and never on timings or on how much memory is free.
std::shared_ptr<const Dnn::Plan> Dnn::MakePlan(const Convolution& c,
                                               std::vector<int64_t> problem) const {
  using enum Convolution::Role;
  auto plan = std::make_shared<Plan>(
      std::move(problem), c.result, c.dtype == KR_DTYPE_FLOAT64, DirectionTo(c.result),
      std::array{DescribeTensor(c, kImage), DescribeTensor(c, kWeight), DescribeTensor(c, kOutput)},
      DescribeWindows(c));
  const Direction& way = plan->direction;
  for (const int algorithm : way.algorithms) {
    const int status = way.workspace_size(
        handle_, plan->tensors[way.first].get(), plan->tensors[way.second].get(),
        plan->windows.get(), plan->tensors[c.result].get(), algorithm, &plan->workspace_bytes);
    if (IsRefusal(status)) continue;
    CheckCudnn(status);
    plan->algorithm = algorithm;
    if (plan->workspace_bytes <= kMostWorkspaceBytes) return plan;
  }
  return nullptr;
}

int64_t Dnn::WorkspaceBytes(const Plan& plan) { return static_cast<int64_t>(plan.workspace_bytes); }

LibraryCall Dnn::CallOf(std::shared_ptr<const Plan> plan, std::array<const void*, 4> addresses,
                        bool accumulate) {
  LibraryCall call = {plan->problem, addresses};
  call.problem.push_back(accumulate ? 1 : 0);
  call.run = [this, plan = std::move(plan), addresses, accumulate](CUstream stream) {
    static constexpr float kSingles[] = {0, 1};
    static constexpr double kDoubles[] = {0, 1};
    const auto factor = [&](bool one) {
      return plan->is_wide ? static_cast<const void*>(&kDoubles[one]) : &kSingles[one];
    };
    const std::lock_guard lock(mutex_);
    if (stream != stream_) CheckCudnn(TheCudnn()->cudnnSetStream(handle_, stream));
    stream_ = stream;
    const Direction& way = plan->direction;
    CheckCudnn(way.convolve(
        handle_, factor(true), plan->tensors[way.first].get(), addresses[way.first],
        plan->tensors[way.second].get(), addresses[way.second], plan->windows.get(),
        plan->algorithm, const_cast<void*>(addresses[3]), plan->workspace_bytes, factor(accumulate),
        plan->tensors[plan->result].get(), const_cast<void*>(addresses[plan->result])));
  };
  return call;
}

}  // namespace keyrail::cuda
