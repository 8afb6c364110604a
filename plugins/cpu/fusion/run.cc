// Runs a Program.
#include <algorithm>
#include <cstring>

#include "plugins/cpu/fusion/fold_tree.h"
#include "plugins/cpu/fusion/program.h"
#include "plugins/cpu/nn/channel_factors.h"

namespace keyrail::cpu {
namespace {

// A pass asks whether to stop after this much work, which takes some tens of milliseconds.
constexpr int64_t kWorkBetweenChecks = 1 << 28;
// Each share of a reduction leaves something for one thread to merge, so they are few.
constexpr int64_t kSharesPerThread = 4;

// What a thread has added up of results whose other terms are in other threads' tiles.
struct Unfinished {
  int64_t tile;  // One of those that give these results.
  std::vector<FoldTree> trees;
};

// One thread's registers, and the tile that it is at.
class Machine {
  using Instruction = Program::Instruction;

 public:
  Machine(const Program& program, KrTensor* const* values, std::byte* factors)
      : program_(program), tiles_(program.tiles), trees_(NewTrees()) {
    const int64_t count = std::ssize(program.buffers);
    const int64_t pointers = 2 * count + program.most_operands;
    std::byte* registers = scratch_.Get(program.register_bytes + pointers * sizeof(std::byte*));
    origins_ = reinterpret_cast<std::byte**>(registers + program.register_bytes);
    bases_ = origins_ + count;
    at_ = bases_ + count;
    for (int64_t k = 0; k < count; ++k) {
      using enum Program::Buffer::Kind;
      const Program::Buffer& buffer = program.buffers[k];
      bases_[k] = origins_[k] = buffer.kind == kTensor    ? DataOf<std::byte>(values[buffer.index])
                                : buffer.kind == kFactors ? factors + buffer.index
                                : buffer.kind == kRegister
                                    ? registers + buffer.index
                                    : const_cast<std::byte*>(buffer.number.bytes);
    }
    std::ranges::copy(tiles_.extents, extents_);
    extents_[program.unit_axis()] = 1;
    std::fill_n(starts_, program.unit_axis(), 0);
  }

  // Adds to `unfinished` the results that began or end in other tiles.
  void Run(int64_t begin, int64_t end, std::vector<Unfinished>& unfinished) {
    MoveTo(begin);
    int64_t left = tiles_.per_result - begin % tiles_.per_result;
    for (int64_t tile = begin; tile < end; ++tile) {
      if (tile > begin) Advance();
      int64_t share = 0;
      for (const Instruction& instruction : program_.body) {
        Prefetch(share++);
        Execute(instruction);
      }
      if (tiles_.per_result == 1 || (--left > 0 && tile + 1 < end)) continue;
      if (left == 0 && tile + 1 - begin >= tiles_.per_result) {
        for (const Instruction& instruction : program_.ending) Execute(instruction);
      } else {
        unfinished.push_back({tile, std::exchange(trees_, NewTrees())});
      }
      left = tiles_.per_result;
    }
  }

  // For results that have all their leaves now.
  void Finish(Unfinished whole) {
    MoveTo(whole.tile);
    trees_ = std::move(whole.trees);
    for (const Instruction& instruction : program_.ending) Execute(instruction);
  }

 private:
  std::vector<FoldTree> NewTrees() const {
    return {program_.foldings.begin(), program_.foldings.end()};
  }

  void SetStart(int axis, int64_t start) {
    const int64_t extent = std::min(tiles_.extents[axis], tiles_.sizes[axis] - start);
    // What was kept from a smaller tile will not do.
    moved_ |= extent > extents_[axis] ? ~AxisSet{0} : Only(axis);
    starts_[axis] = start;
    extents_[axis] = extent;
  }

  void MoveTo(int64_t tile) {
    moved_ = ~AxisSet{0};
    for (size_t i = tiles_.grid.size(); i-- > 0;) {
      const int axis = tiles_.grid[i];
      SetStart(axis, tile % tiles_.CountAlong(axis) * tiles_.extents[axis]);
      tile /= tiles_.CountAlong(axis);
    }
    FindBases();
  }

  void Advance() {
    moved_ = 0;
    for (size_t i = tiles_.grid.size(); i-- > 0;) {
      const int axis = tiles_.grid[i];
      const int64_t next = starts_[axis] + tiles_.extents[axis];
      SetStart(axis, next < tiles_.sizes[axis] ? next : 0);
      if (starts_[axis] != 0) break;
    }
    FindBases();
  }

  void FindBases() {
    for (size_t k = 0; k < program_.buffers.size(); ++k) {
      const std::vector<int64_t>& strides = program_.buffers[k].strides;
      if (strides.empty()) continue;
      int64_t offset = 0;
      for (const int axis : tiles_.grid) offset += starts_[axis] * strides[axis];
      bases_[k] = Shifted(origins_[k], offset);
    }
  }

  // The address may lie beyond the tensor: that of a piece of a join in a tile that has none of it.
  static std::byte* Shifted(std::byte* address, int64_t bytes) {
    return reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(address) + bytes);
  }

  // Each instruction asks for a share of the next tile. GCC drops the call of a function that only
  // prefetches, unless it is inlined first.
  [[gnu::always_inline]] void Prefetch(int64_t share) const {
    for (const auto& [k, bytes, each] : program_.prefetched) {
      for (int64_t offset = 0; offset < each; offset += kCacheLine) {
        __builtin_prefetch(Shifted(bases_[k], bytes + share * each + offset));
      }
    }
  }

  int64_t Times(const Program::Loop& loop) const { return extents_[loop.axis] * loop.scale; }

  void Execute(const Instruction& instruction) {
    if (instruction.renewed_by != 0 && (instruction.renewed_by & moved_) == 0) return;
    for (size_t k = 0; k < instruction.operands.size(); ++k) {
      at_[k] = Shifted(bases_[instruction.operands[k].buffer], instruction.operands[k].offset);
    }
    switch (instruction.kind) {
      case Instruction::Kind::kCopy:
        return instruction.clip.axis == kNoAxis ? Copy(instruction) : CopyClipped(instruction);
      case Instruction::Kind::kMap:
        return ForEachRow(instruction, [&](const void* const* in, std::byte* out, int64_t count) {
          instruction.map(out, in, instruction.repeated, count);
        });
      case Instruction::Kind::kChain:
        return ForEachPlane(instruction, [&](int64_t rows, int64_t cols) {
          instruction.chain(instruction.steps.data(), at_, rows, cols);
        });
      case Instruction::Kind::kRow:
        return ForEachRow(instruction, [&](const void* const* in, std::byte* out, int64_t count) {
          const void* all[3] = {};
          for (int k = 0; k < 3; ++k) all[k] = Has(instruction.given, k) ? *in++ : nullptr;
          instruction.row(instruction.operands[0].dtype, out, all, instruction.eps, count);
        });
      case Instruction::Kind::kFold:
        return FoldLeaves(instruction);
      case Instruction::Kind::kCollapse:
        return Collapse(instruction);
    }
  }

  // Calls `body(rows, cols)` with `at_` on each plane of the two innermost loops.
  template <typename Body>
  void ForEachPlane(const Instruction& instruction, const Body& body, size_t levels = SIZE_MAX) {
    levels = std::min(levels, instruction.loops.size());
    if (levels == 2) return body(Times(instruction.loops[1]), Times(instruction.loops[0]));
    const Program::Loop& loop = instruction.loops[levels - 1];
    const int64_t times = Times(loop);
    for (int64_t i = 1; i <= times; ++i) {
      ForEachPlane(instruction, body, levels - 1);
      const int64_t steps = i < times ? 1 : 1 - times;
      for (size_t k = 0; k < loop.strides.size(); ++k) at_[k] += steps * loop.strides[k];
    }
  }

  template <typename Body>
  void ForEachRow(const Instruction& instruction, const Body& body) {
    ForEachPlane(instruction, [&](int64_t rows, int64_t cols) {
      const std::vector<int64_t>& strides = instruction.loops[1].strides;
      for (int64_t row = 0; row < rows; ++row) {
        const void* in[4] = {};
        for (size_t k = 1; k < strides.size(); ++k) in[k - 1] = at_[k] + row * strides[k];
        body(in, at_[0] + row * strides[0], cols);
      }
    });
  }

  void Copy(const Instruction& copy) {
    // A copy of an input may have been given that input's memory.
    if (at_[0] == at_[1]) return;
    ForEachPlane(copy, [&](int64_t rows, int64_t cols) {
      const auto matrix = [&](int k) {
        return Matrix{at_[k], copy.operands[k].dtype,   rows,
                      cols,   copy.loops[1].strides[k], copy.loops[0].strides[k]};
      };
      CopyMatrix(matrix(0), matrix(1));
    });
  }

  void CopyClipped(const Instruction& copy) {
    const Program::Clip& clip = copy.clip;
    const int64_t extent = extents_[clip.axis];
    const int64_t first = std::max<int64_t>(clip.begin - starts_[clip.axis], 0);
    const int64_t end = std::min(clip.end - starts_[clip.axis], extent);
    if (first >= end) return;
    for (int k = 0; k < 2; ++k) at_[k] = Shifted(at_[k], first * clip.strides[k]);
    extents_[clip.axis] = end - first;
    Copy(copy);
    extents_[clip.axis] = extent;
  }

  void FoldLeaves(const Instruction& instruction) {
    const Program::Folding& folding = program_.foldings[instruction.fold];
    const FoldOrder& order = folding.order;
    FoldTree& tree = trees_[instruction.fold];
    int64_t first = 0;
    int64_t count = 1;
    for (const int axis : order.axes) {
      first = first * tiles_.sizes[axis] + starts_[axis];
      count *= extents_[axis];
    }
    int64_t in_line = first == 0 ? 0 : first % order.line;
    int64_t leaf = 0;
    if (first != 0) {
      leaf = first / order.line * CeilDiv(order.line, order.depth) + in_line / order.depth;
    }
    std::byte* const results = at_[0];
    for (int64_t done = 0; done < count; ++leaf) {
      const int64_t depth = std::min(order.depth, order.line - in_line);
      const Partials room = folding.is_one_leaf ? Partials{results, nullptr} : tree.Next();
      ForEachPlane(instruction, [&](int64_t /*rows*/, int64_t width) {
        const auto input = [&](int k) {
          const int64_t step = folding.term_strides[k];
          const Matrix by_rows = {at_[1 + k] + done * step,
                                  instruction.operands[1].dtype,
                                  width,
                                  depth,
                                  instruction.loops[0].strides[1 + k],
                                  step};
          return order.by_rows ? by_rows : by_rows.Transposed();
        };
        // The result's register says only where among the results these are.
        const int64_t offset = at_[0] - results;
        Partials out = {static_cast<std::byte*>(room.values) + offset, nullptr};
        if (folding.pairs != nullptr) return folding.pairs(input(0), input(1), out.values);
        if (folding.locates) {
          const int64_t index = offset / int64_t{sizeof(int64_t)};
          const int64_t size = ItemSize(instruction.operands[1].dtype);
          out = {static_cast<std::byte*>(room.values) + index * size, room.positions + index};
        }
        (order.by_rows ? folding.loops->rows : folding.loops->columns)(input(0), first + done, out);
      });
      if (!folding.is_one_leaf) tree.Add(leaf);
      done += depth;
      in_line = in_line + depth < order.line ? in_line + depth : 0;
    }
  }

  void Collapse(const Instruction& instruction) {
    const Program::Folding& folding = program_.foldings[instruction.fold];
    const Partials all = trees_[instruction.fold].Collapse();
    std::memcpy(at_[0], folding.locates ? all.positions : all.values,
                folding.width * ItemSize(instruction.operands[0].dtype));
  }

  const Program& program_;
  const Tiles& tiles_;
  std::vector<FoldTree> trees_;
  Scratch scratch_;
  std::byte** origins_;  // By buffer.
  std::byte** bases_;    // The same at this tile.
  std::byte** at_;       // By operand of the current instruction.
  AxisSet moved_ = 0;    // Since the last tile.
  int64_t starts_[fusion::kMostAxes];
  int64_t extents_[fusion::kMostAxes + 1];
};

void FindFactors(const Program::Norm& norm, KrTensor* const* values, std::byte* factors) {
  KrValue parameters[5];
  std::ranges::transform(norm.parameters, parameters, [&](const KrValue& given) {
    return given.tag == KR_GRAPH_VALUE ? kr_tensor(values[given.as.i]) : given;
  });
  FindChannelFactors(parameters,
                     Matrix::Dense(factors + norm.offset, norm.dtype, 3, norm.channels));
}

}  // namespace

void Program::Run(KrTensor* const* values) const {
  if (loops != &ActiveLoops()) Fail(KR_ERROR_DECLINED, "the instruction set has been changed");
  Scratch scratch;
  std::byte* const factors = scratch.Get(factor_bytes);
  for (const Norm& norm : norms) FindFactors(norm, values, factors);

  std::optional<Unfinished> pending;
  const auto finish = [&] {
    if (pending) Machine(*this, values, factors).Finish(std::move(*pending));
  };
  const int64_t batch = CeilDiv(kWorkBetweenChecks, work);
  for (int64_t first = 0; first < tiles.count; first += batch) {
    if (first > 0) Check(api->interrupt_check());
    const int64_t count = std::min(batch, tiles.count - first);
    if (tiles.per_result == 1) {
      ParallelFor(count, work, [&](int64_t begin, int64_t end) {
        std::vector<Unfinished> none;
        Machine(*this, values, factors).Run(first + begin, first + end, none);
      });
      continue;
    }
    const int64_t shares = std::min(count, kSharesPerThread * NumThreads());
    std::vector<std::vector<Unfinished>> left(shares);
    ParallelFor(shares, count / shares * work, [&](int64_t begin, int64_t end) {
      Machine(*this, values, factors)
          .Run(first + count * begin / shares, first + count * end / shares, left[begin]);
    });
    for (std::vector<Unfinished>& share : left) {
      for (Unfinished& next : share) {
        if (!pending || pending->tile / tiles.per_result != next.tile / tiles.per_result) {
          finish();
          pending = std::move(next);
          continue;
        }
        for (size_t k = 0; k < foldings.size(); ++k) {
          pending->trees[k].Append(std::move(next.trees[k]));
        }
      }
    }
  }
  finish();
}

}  // namespace keyrail::cpu
