// A stand-in for cuDNN, written from the definition of a convolution. It aborts if it is allowed to
// round float32 to TF32, or to use an algorithm whose results vary.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "keyrail/sdk/element.h"
#include "plugins/cuda/cudnn_api.h"
#include "plugins/cuda/testing/machine.h"

namespace {

using namespace keyrail;
using namespace keyrail::stand_in;

constexpr size_t kWorkspaceBytes = 1000;

struct Handle {
  CUcontext context;
  CUstream stream = nullptr;
};

struct Layout {
  int type;
  std::vector<int> shape;

  int64_t count() const { return std::reduce(shape.begin(), shape.end(), 1, std::multiplies()); }
  // Of one channel.
  int64_t positions() const { return count() / shape[0] / shape[1]; }
};

struct Windows {
  std::vector<int> padding;
  std::vector<int> strides;
  std::vector<int> dilations;
  int compute_type;
  int groups = 1;
  int math = cudnn::kDefaultMath;
};

enum Role { kImage, kWeight, kOutput };

struct Problem {
  Layout of[3];
  Windows windows;
  Role result;

  Problem(void* image, void* weight, void* output, void* convolution, Role computed)
      : of{*static_cast<Layout*>(image), *static_cast<Layout*>(weight),
           *static_cast<Layout*>(output)},
        windows(*static_cast<Windows*>(convolution)),
        result(computed) {}

  int Check(int algorithm) const {
    const auto& [x, w, y] = of;
    if (x.type == cudnn::kFloat && windows.math != cudnn::kFmaMath) Die("cuDNN may use TF32");
    if (algorithm > 1 || (result != kOutput && algorithm == 0)) Die("that algorithm is unsteady");
    bool fits = x.type == w.type && x.type == y.type && x.shape[0] == y.shape[0] &&
                x.shape[1] == w.shape[1] * windows.groups && y.shape[1] == w.shape[0] &&
                x.shape.size() == windows.padding.size() + 2 &&
                windows.compute_type == (x.type == cudnn::kDouble ? x.type : cudnn::kFloat);
    for (size_t i = 0; fits && i < windows.padding.size(); ++i) {
      const int room = x.shape[2 + i] + 2 * windows.padding[i] -
                       ((w.shape[2 + i] - 1) * windows.dilations[i] + 1);
      fits = y.shape[2 + i] == room / windows.strides[i] + 1;
    }
    if (!fits) Die("the descriptors of a convolution do not agree");
    // As in cuDNN, this algorithm does not take every dilation.
    const bool refuses = result == kOutput && algorithm == 1 && windows.dilations.back() > 1;
    return refuses ? cudnn::kNotSupported : cudnn::kSuccess;
  }

  // The image's position that a tap of a window reads, or -1.
  int64_t PositionOf(int64_t window, int64_t tap) const {
    int64_t position = 0;
    for (int64_t i = std::ssize(windows.padding) - 1, step = 1; i >= 0; --i) {
      const int size = of[kImage].shape[2 + i];
      const int taps = of[kWeight].shape[2 + i];
      const int count = of[kOutput].shape[2 + i];
      const int64_t index = window % count * windows.strides[i] +
                            tap % taps * windows.dilations[i] - windows.padding[i];
      if (index < 0 || index >= size) return -1;
      position += index * step;
      step *= size;
      window /= count;
      tap /= taps;
    }
    return position;
  }

  template <typename T>
  void Run(const void* const* data, double alpha, double beta) const {
    const auto& [x, w, y] = of;
    const auto at = [&](int role, int64_t i) {
      return ConvertElement<double>(static_cast<const T*>(data[role])[i]);
    };
    const int64_t sizes[] = {x.positions(), w.positions(), y.positions()};
    const int first = (result + 1) % 3;
    const int second = (result + 2) % 3;
    std::vector<double> sums(of[result].count());
    for (int64_t pair = 0; pair < sizes[kOutput] * sizes[kWeight]; ++pair) {
      const int64_t window = pair / sizes[kWeight];
      const int64_t tap = pair % sizes[kWeight];
      const int64_t position = PositionOf(window, tap);
      for (int64_t row = 0; position >= 0 && row < y.shape[0] * y.shape[1]; ++row) {
        const int64_t output = row % y.shape[1];
        const int64_t channels =
            row / y.shape[1] * x.shape[1] + output / (y.shape[1] / windows.groups) * w.shape[1];
        for (int64_t c = 0; c < w.shape[1]; ++c) {
          const int64_t places[] = {(channels + c) * sizes[kImage] + position,
                                    (output * w.shape[1] + c) * sizes[kWeight] + tap,
                                    row * sizes[kOutput] + window};
          sums[places[result]] += at(first, places[first]) * at(second, places[second]);
        }
      }
    }
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      static_cast<T*>(const_cast<void*>(data[result]))[i] =
          ConvertElement<T>(alpha * sums[i] + (beta != 0 ? beta * at(result, i) : 0));
    }
  }
};

int SizeWorkspace(const Problem& problem, int algorithm, size_t* nbytes) {
  *nbytes = algorithm == 1 ? kWorkspaceBytes : 0;
  return problem.Check(algorithm);
}

int Convolve(void* given, const Problem& problem, std::array<const void*, 3> data, int algorithm,
             const void* workspace, size_t nbytes, const void* alpha, const void* beta) {
  const Handle& handle = *static_cast<Handle*>(given);
  if (handle.context != CurrentContext() || handle.stream == nullptr)
    Die("cuDNN's handle is wrong");
  size_t needed = 0;
  if (const int status = SizeWorkspace(problem, algorithm, &needed)) return status;
  if (nbytes < needed || (needed > 0 && !IsAllocated(handle.context, workspace, nbytes))) {
    Die("cuDNN's workspace is too small");
  }
  if (std::ranges::any_of(data, [](auto* p) { return reinterpret_cast<uintptr_t>(p) % 16 != 0; })) {
    Die("an operand of cuDNN is misaligned");
  }
  const int type = problem.of[kImage].type;
  const auto factor = [&](const void* number) {
    return type == cudnn::kDouble ? *static_cast<const double*>(number)
                                  : *static_cast<const float*>(number);
  };
  const auto run = type == cudnn::kDouble  ? &Problem::Run<double>
                   : type == cudnn::kFloat ? &Problem::Run<float>
                   : type == cudnn::kHalf  ? &Problem::Run<Float16>
                                           : &Problem::Run<BFloat16>;
  const CUresult result = Enqueue(handle.stream, [=, times = factor(alpha), kept = factor(beta)] {
    (problem.*run)(data.data(), times, kept);
  });
  return result == CUDA_SUCCESS ? cudnn::kSuccess : cudnn::kInternalError;
}

template <typename T>
int Create(void** descriptor) {
  *descriptor = new T{};
  return cudnn::kSuccess;
}

template <typename T>
int Destroy(void* descriptor) {
  delete static_cast<T*>(descriptor);
  return cudnn::kSuccess;
}

}  // namespace

size_t cudnnGetCudartVersion() { return Setting("STAND_IN_CUDNN_RUNTIME", 12000); }
const char* cudnnGetErrorString(int /*status*/) { return "a cuDNN error"; }

int cudnnCreate(void** handle) {
  KEYRAIL_ENTER(int);
  if (CurrentContext() == nullptr) return cudnn::kNotInitialized;
  *handle = new Handle{CurrentContext()};
  return cudnn::kSuccess;
}

int cudnnSetStream(void* handle, CUstream stream) {
  static_cast<Handle*>(handle)->stream = stream;
  return cudnn::kSuccess;
}

int cudnnCreateTensorDescriptor(void** descriptor) { return Create<Layout>(descriptor); }
int cudnnDestroyTensorDescriptor(void* descriptor) { return Destroy<Layout>(descriptor); }
int cudnnCreateFilterDescriptor(void** descriptor) { return Create<Layout>(descriptor); }
int cudnnDestroyFilterDescriptor(void* descriptor) { return Destroy<Layout>(descriptor); }
int cudnnCreateConvolutionDescriptor(void** descriptor) { return Create<Windows>(descriptor); }
int cudnnDestroyConvolutionDescriptor(void* descriptor) { return Destroy<Windows>(descriptor); }

int cudnnSetFilterNdDescriptor(void* descriptor, int type, int format, int rank, const int* shape) {
  if (format != cudnn::kChannelsFirst || rank < 4 || rank > 5) Die("cuDNN has no such layout");
  *static_cast<Layout*>(descriptor) = {type, {shape, shape + rank}};
  return cudnn::kSuccess;
}

int cudnnSetTensorNdDescriptor(void* descriptor, int type, int rank, const int* shape,
                               const int* strides) {
  for (int i = rank - 1, step = 1; i >= 0; step *= shape[i--]) {
    if (strides[i] != step) Die("only contiguous tensors are supported");
  }
  return cudnnSetFilterNdDescriptor(descriptor, type, cudnn::kChannelsFirst, rank, shape);
}

int cudnnSetConvolutionNdDescriptor(void* descriptor, int axes, const int* padding,
                                    const int* strides, const int* dilations, int mode,
                                    int compute_type) {
  if (mode != cudnn::kCrossCorrelation) Die("only cross-correlation is supported");
  *static_cast<Windows*>(descriptor) = {{padding, padding + axes},
                                        {strides, strides + axes},
                                        {dilations, dilations + axes},
                                        compute_type};
  return cudnn::kSuccess;
}

int cudnnSetConvolutionGroupCount(void* descriptor, int groups) {
  static_cast<Windows*>(descriptor)->groups = groups;
  return cudnn::kSuccess;
}

int cudnnSetConvolutionMathType(void* descriptor, int math_type) {
  static_cast<Windows*>(descriptor)->math = math_type;
  return cudnn::kSuccess;
}

int cudnnGetConvolutionForwardWorkspaceSize(void* /*handle*/, void* image, void* weight,
                                            void* windows, void* output, int algorithm,
                                            size_t* nbytes) {
  return SizeWorkspace({image, weight, output, windows, kOutput}, algorithm, nbytes);
}

int cudnnGetConvolutionBackwardDataWorkspaceSize(void* /*handle*/, void* weight, void* output,
                                                 void* windows, void* image, int algorithm,
                                                 size_t* nbytes) {
  return SizeWorkspace({image, weight, output, windows, kImage}, algorithm, nbytes);
}

int cudnnGetConvolutionBackwardFilterWorkspaceSize(void* /*handle*/, void* image, void* output,
                                                   void* windows, void* weight, int algorithm,
                                                   size_t* nbytes) {
  return SizeWorkspace({image, weight, output, windows, kWeight}, algorithm, nbytes);
}

int cudnnConvolutionForward(void* handle, const void* alpha, void* image, const void* x,
                            void* weight, const void* w, void* windows, int algorithm,
                            void* workspace, size_t nbytes, const void* beta, void* output,
                            void* y) {
  KEYRAIL_ENTER(int);
  return Convolve(handle, {image, weight, output, windows, kOutput}, {x, w, y}, algorithm,
                  workspace, nbytes, alpha, beta);
}

int cudnnConvolutionBackwardData(void* handle, const void* alpha, void* weight, const void* w,
                                 void* output, const void* y, void* windows, int algorithm,
                                 void* workspace, size_t nbytes, const void* beta, void* image,
                                 void* x) {
  KEYRAIL_ENTER(int);
  return Convolve(handle, {image, weight, output, windows, kImage}, {x, w, y}, algorithm, workspace,
                  nbytes, alpha, beta);
}

int cudnnConvolutionBackwardFilter(void* handle, const void* alpha, void* image, const void* x,
                                   void* output, const void* y, void* windows, int algorithm,
                                   void* workspace, size_t nbytes, const void* beta, void* weight,
                                   void* w) {
  KEYRAIL_ENTER(int);
  return Convolve(handle, {image, weight, output, windows, kWeight}, {x, w, y}, algorithm,
                  workspace, nbytes, alpha, beta);
}
