// Chooses among the ways to tile a group, by rough counts of the cycles that they take.
#include <algorithm>
#include <cmath>

#include "plugins/cpu/common/tiling.h"
#include "plugins/cpu/fusion/assemble.h"

namespace keyrail::cpu {
namespace {

constexpr int64_t kUsualTile = 4 << 10;  // In elements.
constexpr int64_t kSmallestTile = 1 << 10;
constexpr int64_t kStreamedTile = 16 << 10;  // For a program that keeps little in the cache.
constexpr int64_t kRegisterBytes = 13
                                   << 10;  // They leave room for the inputs in the nearest cache.
constexpr int64_t kNearestCacheBytes = 32 << 10;
constexpr int kMostVectorAxes = 3;
constexpr double kLanes = 8;

// Counting inputs, results, and the three factors of each batch_norm. The caches and their
// prefetchers follow only so many streams.
constexpr size_t kMostFusedTensors = 24;

size_t CountTensors(const fusion::Group& group) {
  std::vector<int32_t> inputs;
  size_t others = 0;
  for (const fusion::Stage& stage : group.stages) {
    others += (stage.operation->parameters.empty() ? 0 : 3) + (stage.is_stored ? 1 : 0);
    for (const fusion::Access& access : stage.operands) {
      if (access.source == fusion::kNoStage && std::ranges::count(inputs, access.value) == 0) {
        inputs.push_back(access.value);
      }
    }
  }
  return inputs.size() + others;
}

double TimesOf(const Program& program, const Program::Loop& loop) {
  const int64_t extent = loop.axis == program.unit_axis() ? 1 : program.tiles.extents[loop.axis];
  return static_cast<double>(extent * loop.scale);
}

double CyclesOfCopy(const Program::Instruction& copy, double rows, double cols) {
  const int64_t size = ItemSize(copy.operands[1].dtype);
  const int64_t step = copy.loops[0].strides[1] / size;
  const bool has_runs = copy.loops[0].strides[0] == ItemSize(copy.operands[0].dtype) && cols >= 8;
  if (has_runs && (step == 0 || step == 1)) return rows * (cols / kLanes + 10);
  if (has_runs && step >= -1 && step <= 4) return rows * (cols / 3 + 10);
  const bool is_square = has_runs && rows >= 16 && copy.loops[1].strides[1] == size;
  return rows * cols * (is_square ? 0.5 : 1.5);
}

double CyclesOfFold(const Program& program, const Program::Folding& fold, double results) {
  double terms = 1;
  for (const int axis : fold.order.axes) terms *= static_cast<double>(program.tiles.extents[axis]);
  const double leaves = std::ceil(terms / static_cast<double>(fold.order.depth));
  const double vectors = std::ceil(results / kLanes);
  const double merging = fold.is_one_leaf ? 0 : leaves * vectors * (fold.locates ? 10 : 2);
  const double each = fold.locates ? 2 : 1;
  if (fold.order.by_rows)
    return merging + results * each * (terms / kLanes + leaves * (fold.pairs != nullptr ? 12 : 25));
  return merging + vectors * terms * each + leaves * 30;
}

double CyclesOf(const Program& program, const Program::Instruction& instruction) {
  using enum Program::Instruction::Kind;
  const double cols = TimesOf(program, instruction.loops[0]);
  const double rows = TimesOf(program, instruction.loops[1]);
  double planes = 1;
  for (size_t i = 2; i < instruction.loops.size(); ++i) {
    planes *= TimesOf(program, instruction.loops[i]);
  }
  double cycles = rows * (cols / kLanes * 2 + 20);
  if (instruction.kind == kCopy) cycles = CyclesOfCopy(instruction, rows, cols);
  if (instruction.kind == kFold) {
    cycles = CyclesOfFold(program, program.foldings[instruction.fold], cols);
  }
  if (instruction.kind == kChain) {
    const double vectors = rows * (cols < 16 ? cols : std::ceil(cols / kLanes));
    cycles = static_cast<double>(instruction.steps.size()) * std::max(vectors, 8.0) * 0.75;
  }
  cycles = planes * (cycles + 30);
  // What is kept is made again only when a slower axis moves.
  const Tiles& tiles = program.tiles;
  for (size_t i = tiles.grid.size(); instruction.renewed_by != 0 && i-- > 0;) {
    if (Has(instruction.renewed_by, tiles.grid[i])) break;
    cycles /= static_cast<double>(tiles.CountAlong(tiles.grid[i]));
  }
  return cycles;
}

double CyclesOf(const Program& program) {
  double cycles = 50;
  for (const auto& instruction : program.body) cycles += CyclesOf(program, instruction);
  for (const auto& instruction : program.ending) {
    cycles += CyclesOf(program, instruction) / static_cast<double>(program.tiles.per_result);
  }
  const bool spills = program.register_bytes > kNearestCacheBytes;
  return cycles * static_cast<double>(program.tiles.count) * (spills ? 1.5 : 1);
}

// Of the registers that each tile fills anew.
int64_t PassingBytes(const Program& program) {
  int64_t bytes = program.register_bytes;
  for (const Program::Instruction& instruction : program.body) {
    if (instruction.renewed_by != 0) bytes -= program.buffers[instruction.operands[0].buffer].bytes;
  }
  return bytes;
}

// With tiles as large as its registers allow.
std::optional<Program> AssembleAlong(const fusion::Group& group, Methods methods, int vector_axis) {
  std::optional<Tiles> tiles = CutIntoTiles(group, methods, vector_axis, kUsualTile);
  if (!tiles) return {};
  Program program = Assemble(group, methods, std::move(*tiles));
  int64_t area = kUsualTile;
  if (program.register_bytes > kRegisterBytes) {
    area = std::max(kSmallestTile, area * kRegisterBytes / program.register_bytes);
  } else if (program.tiles.count > 64 &&
             PassingBytes(program) <= kRegisterBytes * kUsualTile / kStreamedTile) {
    area = kStreamedTile;
  } else {
    return program;
  }
  tiles = CutIntoTiles(group, methods, vector_axis, area);
  if (tiles->extents == program.tiles.extents) return program;
  return Assemble(group, methods, std::move(*tiles));
}

}  // namespace

bool IsWorthAProgram(const fusion::Group& group, Methods methods) {
  return CountTensors(group) <= kMostFusedTensors && HasGoodTiles(group, methods);
}

Program PlanProgram(const fusion::Group& group, Methods methods) {
  const int innermost = group.num_axes() - 1;
  Program best = *AssembleAlong(group, methods, innermost);
  // Vectors along another axis cost transposing copies, but may spare short rows and their folds.
  std::vector<int> others;
  if (innermost > 0 && group.sizes[innermost] < (best.foldings.empty() ? 1 : 8) * kShortRow) {
    for (int axis = innermost; axis-- > 0 && others.size() < kMostVectorAxes;) {
      if (group.sizes[axis] >= kShortRow / 2) others.push_back(axis);
    }
  }
  for (const int axis : others) {
    std::optional<Program> other = AssembleAlong(group, methods, axis);
    if (other && CyclesOf(*other) < CyclesOf(best)) best = std::move(*other);
  }
  return best;
}

}  // namespace keyrail::cpu
