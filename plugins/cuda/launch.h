// What the host's half of every kernel needs: settings, parameters, scratch memory and the launch.
#pragma once

#include <bit>

#include "keyrail/sdk/element.h"
#include "keyrail/sdk/plugin.h"
#include "libs/strided/nest.h"
#include "plugins/cuda/stream.h"

namespace keyrail::cuda {

using strided::CeilDiv;
using strided::Nest;

// Each is in the file of its name.
void RegisterGenerators(const Registrar& registrar);
void RegisterIndexing(const Registrar& registrar);
void RegisterLines(const Registrar& registrar);
void RegisterPointwise(const Registrar& registrar);
void RegisterProducts(const Registrar& registrar);
void RegisterReductions(const Registrar& registrar);

static_assert(+kBool == KR_DTYPE_BOOL && +kUInt8 == KR_DTYPE_UINT8 &&
              +kFloat16 == KR_DTYPE_FLOAT16 && +kComplex128 == KR_DTYPE_COMPLEX128);
static_assert(sizeof(Settings) == 16);

// The type T in which a kernel computes on a dtype.
constexpr uint8_t ComputeDType(KrDType dtype) {
  if (IsInexact(dtype) || ItemSize(dtype) == 8) return IsHalf(dtype) ? +kFloat32 : dtype;
  return KindOf(dtype) == Kind::kSigned ? kInt32 : kUInt32;
}

// A dtype that carries `nbytes` bytes unchanged.
constexpr uint8_t DTypeOfSize(int64_t nbytes) {
  constexpr uint8_t kBySize[] = {kUInt8, kUInt16, kUInt32, kUInt64, kComplex128};
  return kBySize[std::countr_zero<uint64_t>(nbytes)];
}

inline Bits BitsOf(const KrValue& number, KrDType dtype) {
  Bits bits = {};
  StoreElement(number, dtype, &bits);
  return bits;
}

// The device's address of the first element, or null. The host never follows it.
template <typename T = char>
T* AddressOf(const KrTensor* tensor) {
  if (tensor == nullptr || tensor->numel == 0) return nullptr;
  void* address = kr_tensor_data(tensor);
  if ((reinterpret_cast<uintptr_t>(address) & (tensor->itemsize - 1)) != 0) {
    Fail(KR_ERROR_DECLINED, "cuda needs ", DTypeName(DTypeOf(tensor)),
         " aligned to its whole size");
  }
  return static_cast<T*>(address);
}

// Fills a kernel's layout from loops that have been coalesced, and returns its rank.
template <int N>
uint8_t Describe(const Nest<N>& nest, Layout<N>& layout, Settings& settings) {
  if (nest.rank() > kMaxRank) {
    Fail(KR_ERROR_DECLINED, "cuda's kernel takes ", kMaxRank, " axes that do not merge, not ",
         nest.rank());
  }
  for (int i = 0; i < nest.rank(); ++i) {
    const strided::Axis<N>& given = nest[nest.rank() - 1 - i];
    auto& axis = layout.axes[i];
    axis.size = given.size;
    std::ranges::copy(given.strides, axis.strides);
    if (i + 1 == nest.rank() || given.size > INT32_MAX) continue;
    axis.shift = std::bit_width(axis.size - 1);
    axis.multiplier =
        static_cast<uint32_t>((((uint64_t{1} << axis.shift) - axis.size) << 32) / axis.size + 1);
  }
  if (nest.rank() > 1 && nest.count() > INT32_MAX) settings.wide = 1;
  return static_cast<uint8_t>(nest.rank());
}

// Whether an operand's innermost axis can be read `pack` elements at a time, wherever it starts.
template <int N>
bool IsPackable(const Nest<N>& outer, const strided::Axis<N>& inner, int operand,
                const void* address, int64_t itemsize, int64_t pack) {
  auto misfit = reinterpret_cast<uintptr_t>(address);
  for (int i = 0; i < outer.rank(); ++i) misfit |= outer[i].strides[operand];
  return inner.strides[operand] == itemsize && (misfit & (itemsize * pack - 1)) == 0;
}

// A grid of teams, one for each of `lines` lines of `length` elements.
struct TeamGrid {
  // With `across`, neighbouring lines are neighbours in memory.
  TeamGrid(int64_t lines, int64_t length, bool across);

  Teams teams;
  uint32_t threads;
  int64_t blocks;
};

// A kernel's call, in its GPU's context.
class Launcher {
 public:
  explicit Launcher(const KrCall& call)
      : device_(call.device), stream_(*static_cast<Stream*>(call.stream)), scope_(stream_.gpu()) {}

  Stream& stream() const { return stream_; }

  // It may be dropped at once, since only later work on this stream can reuse its memory.
  Tensor Scratch(KrDType dtype, int64_t count) const {
    return NewTensor(device_, MakeLayout(dtype, SizeVector{count}));
  }
  void FillWithZeros(const KrTensor* contiguous) const;

  template <typename Parameters>
  void Launch(const Settings& settings, const Parameters& parameters, int64_t blocks,
              uint32_t threads) const {
    static_assert(sizeof(Parameters) <= 4096, "the driver takes no more");
    LaunchGrid(settings, &parameters, blocks, threads);
  }
  // With at least `count` threads.
  template <typename Parameters>
  void Launch(const Settings& settings, const Parameters& parameters, int64_t count) const {
    const int64_t threads = std::min<int64_t>(kMaxThreads, CeilDiv(count, kWarp) * kWarp);
    if (count > 0)
      Launch(settings, parameters, CeilDiv(count, threads), static_cast<uint32_t>(threads));
  }

 private:
  void LaunchGrid(const Settings& settings, const void* parameters, int64_t blocks,
                  uint32_t threads) const;

  const KrDevice* device_;
  Stream& stream_;
  ContextScope scope_;
};

}  // namespace keyrail::cuda
