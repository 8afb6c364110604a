// Runs a Program.
#include <algorithm>

#include "plugins/cpu/fusion/program.h"
#include "plugins/cpu/nn/channel_factors.h"

namespace keyrail::cpu {
namespace {

using Place = Program::Place;
using Addresses = std::array<std::byte*, kMostFusedTensors>;

// A pass asks whether to stop after this much work, which takes some tens of milliseconds.
constexpr int64_t kWorkBetweenChecks = 1 << 28;

// One thread's registers, and the tile that it is at.
class Machine {
 public:
  Machine(const Program& program, const Addresses& origins)
      : program_(program),
        plane_(*program.plane),
        origins_(origins),
        share_(CeilDiv(plane_.width * plane_.height, std::ssize(program.instructions))),
        registers_(scratch_.Get(program.num_registers * program.register_bytes)) {}

  void RunTile(const Nest<kMostFusedTensors>::Offsets& offsets, int64_t row, int64_t col) {
    rows_ = std::min(plane_.height, plane_.rows.size - row);
    cols_ = std::min(plane_.width, plane_.cols.size - col);
    for (size_t k = 0; k < program_.tensors.size(); ++k) {
      tiles_[k] =
          origins_[k] + (offsets[k] + row * plane_.rows.strides[k] + col * plane_.cols.strides[k]);
    }
    int64_t fetched = 0;
    for (const Program::Instruction& instruction : program_.instructions) {
      Prefetch(fetched);
      fetched += share_;
      if (instruction.loop == nullptr) {
        Copy(instruction.out, instruction.in[0]);
      } else if (instruction.by_row) {
        LoopOverRows(instruction);
      } else {
        const void* in[4];
        for (int k = 0; k < instruction.num_inputs; ++k) in[k] = Start(instruction.in[k]);
        instruction.loop(Start(instruction.out), in, instruction.repeated, rows_ * cols_);
      }
    }
  }

 private:
  // The addresses may lie beyond the tensors, where a prefetch does nothing. GCC drops the call of
  // a function that only prefetches, unless it is inlined first.
  [[gnu::always_inline]] void Prefetch(int64_t first) const {
    for (const int32_t k : program_.prefetched) {
      const int64_t itemsize = plane_.cols.strides[k];
      const uintptr_t start =
          reinterpret_cast<uintptr_t>(tiles_[k]) + (rows_ * cols_ + first) * itemsize;
      for (int64_t offset = 0; offset < share_ * itemsize; offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + offset));
      }
    }
  }

  std::byte* Start(Place place) const {
    if (place.kind == Place::Kind::kTensor) return tiles_[place.index];
    if (place.kind == Place::Kind::kRegister) {
      return registers_ + place.index * program_.register_bytes;
    }
    return const_cast<std::byte*>(program_.numbers[place.index].bytes);
  }

  Matrix MatrixOf(Place place) const {
    Matrix tile = Matrix::Dense(Start(place), place.dtype, rows_, cols_);
    if (place.kind == Place::Kind::kNumber) tile.row_stride = tile.col_stride = 0;
    if (place.kind == Place::Kind::kTensor) {
      tile.row_stride = plane_.rows.strides[place.index];
      tile.col_stride = plane_.cols.strides[place.index];
    }
    return tile;
  }

  void Copy(Place to, Place from) const {
    // A copy of an input may have been given that input's memory.
    if (Start(to) != Start(from)) CopyMatrix(MatrixOf(to), MatrixOf(from));
  }

  void LoopOverRows(const Program::Instruction& instruction) const {
    const Matrix out = MatrixOf(instruction.out);
    Matrix inputs[4] = {};
    for (int k = 0; k < instruction.num_inputs; ++k) inputs[k] = MatrixOf(instruction.in[k]);
    for (int64_t row = 0; row < rows_; ++row) {
      const void* in[] = {inputs[0].At(row), inputs[1].At(row), inputs[2].At(row),
                          inputs[3].At(row)};
      instruction.loop(out.At(row), in, instruction.repeated, cols_);
    }
  }

  const Program& program_;
  const Plane<kMostFusedTensors>& plane_;
  const Addresses& origins_;
  const int64_t share_;  // The elements of the next tile that each instruction asks for.
  Scratch scratch_;
  std::byte* registers_;
  Addresses tiles_;
  int64_t rows_ = 0;
  int64_t cols_ = 0;
};

void FindFactors(const Program& program, KrTensor* const* values, Scratch& scratch,
                 Addresses& origins) {
  int64_t channels = 0;
  for (const Program::Norm& norm : program.norms) channels += norm.channels;
  constexpr int64_t kBytesPerChannel = 3 * sizeof(double);
  std::byte* next = scratch.Get(channels * kBytesPerChannel);
  for (const Program::Norm& norm : program.norms) {
    KrValue parameters[5];
    std::ranges::transform(norm.parameters, parameters, [&](const KrValue& given) {
      return given.tag == KR_GRAPH_VALUE ? kr_tensor(values[given.as.i]) : given;
    });
    const Matrix factors = Matrix::Dense(next, norm.dtype, 3, norm.channels);
    FindChannelFactors(parameters, factors);
    for (int k = 0; k < 3; ++k) origins[norm.first_tensor + k] = factors.At(k);
    next += norm.channels * kBytesPerChannel;
  }
}

}  // namespace

void Program::Run(KrTensor* const* values) const {
  if (loops != &ActiveLoops()) Fail(KR_ERROR_DECLINED, "the instruction set has been changed");
  Addresses origins;
  for (size_t k = 0; k < tensors.size(); ++k) {
    if (tensors[k] != kNoValue) origins[k] = DataOf<std::byte>(values[tensors[k]]);
  }
  Scratch factors;
  FindFactors(*this, values, factors, origins);
  Nest<kMostFusedTensors> nest;
  for (const auto& axis : outer) nest.Push(axis);

  const int64_t count = nest.count() * plane->down * plane->across;
  const int64_t work = plane->width * plane->height * cost;
  const int64_t batch = CeilDiv(kWorkBetweenChecks, work);
  for (int64_t first = 0; first < count; first += batch) {
    if (first > 0) Check(api->interrupt_check());
    ParallelFor(std::min(batch, count - first), work, [&](int64_t begin, int64_t end) {
      Machine machine(*this, origins);
      plane->ForEachTile(nest, first + begin, first + end,
                         [&](const auto&... tile) { machine.RunTile(tile...); });
    });
  }
}

}  // namespace keyrail::cpu
