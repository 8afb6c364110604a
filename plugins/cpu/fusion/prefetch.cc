#include "plugins/cpu/fusion/prefetch.h"

#include <algorithm>

namespace keyrail::cpu {
namespace {

constexpr double kShortestStream = 256 << 10;  // In bytes.
// Asking for what the last cache already has only costs time.
constexpr double kLastCacheBytes = 16 << 20;
constexpr size_t kLongProgram = 4;  // A shorter one keeps memory busy by itself.
// What all the streams have asked for has to stay in the nearest cache until it is used.
constexpr int64_t kBytesAheadInAll = 14 << 10;
constexpr int64_t kMostBytesAhead = 4 << 10;

// One way in which the program goes through a large tensor.
struct Stream {
  int buffer;
  int32_t base;
  int64_t offset;
  double bytes;
  bool is_dense;   // Whether it has few gaps.
  bool is_serial;  // Whether each tile is one piece of memory, which the next one follows.
  int64_t next_tile;
};

std::optional<Stream> StreamOf(const Program& program, int buffer, const fusion::Argument& tensor) {
  const Tiles& tiles = program.tiles;
  const std::vector<int64_t>& strides = program.buffers[buffer].strides;
  double bytes = ItemSize(tensor.layout.dtype);
  double tile_bytes = bytes;
  double span = bytes;
  for (int axis = 0; axis < program.unit_axis(); ++axis) {
    if (strides[axis] == 0) continue;
    bytes *= static_cast<double>(tiles.sizes[axis]);
    tile_bytes *= static_cast<double>(tiles.extents[axis]);
    span += static_cast<double>(std::abs(strides[axis]) * (tiles.sizes[axis] - 1));
  }
  const int fastest = tiles.grid.back();
  const int64_t next_tile = strides[fastest] * tiles.extents[fastest];
  if (bytes < kShortestStream || next_tile <= 0) return {};
  return Stream{buffer,
                tensor.base,
                tensor.layout.offset,
                bytes,
                bytes > 0.75 * span,
                tile_bytes > 0.75 * static_cast<double>(next_tile) &&
                    tile_bytes <= static_cast<double>(next_tile),
                next_tile};
}

// Of several shifted views, as a stencil has, only the foremost meets new memory.
std::vector<Stream> FindStreams(const fusion::Group& group, const Program& program) {
  std::vector<fusion::Argument> tensors;
  for (const fusion::Stage& stage : group.stages) {
    const Operation& operation = *stage.operation;
    tensors.insert(tensors.end(), operation.operands.begin(), operation.operands.end());
    tensors.push_back({operation.result, operation.base, operation.layout});
  }
  std::vector<Stream> streams;
  for (int k = 0; k < std::ssize(program.buffers); ++k) {
    if (program.buffers[k].kind != Program::Buffer::Kind::kTensor) continue;
    const auto tensor =
        std::ranges::find(tensors, program.buffers[k].index, &fusion::Argument::value);
    if (const auto stream = StreamOf(program, k, *tensor)) streams.push_back(*stream);
  }
  std::ranges::sort(streams, std::greater(), [](const Stream& stream) {
    return std::tuple(stream.base, stream.is_dense, stream.offset, -stream.buffer);
  });
  const auto covers = [](const Stream& a, const Stream& b) {
    return a.base == b.base && a.is_dense;
  };
  streams.erase(std::unique(streams.begin(), streams.end(), covers), streams.end());
  return streams;
}

// Has the first chain that runs along the stream fetch ahead as it goes. False if there is none.
bool FetchInChain(Program& program, const Stream& stream, int64_t num_streams) {
  for (Program::Instruction& chain : program.body) {
    const auto found = std::ranges::find(chain.operands, stream.buffer, &Program::Operand::buffer);
    if (chain.kind != Program::Instruction::Kind::kChain || found == chain.operands.end()) continue;
    const auto own = found - chain.operands.begin();
    if (chain.loops[0].strides[own] == 0) continue;
    const int64_t ahead = stream.is_serial
                              ? std::min(kBytesAheadInAll / num_streams, kMostBytesAhead)
                              : stream.next_tile;
    const auto added = static_cast<int32_t>(chain.operands.size());
    chain.operands.push_back({stream.buffer, found->dtype, found->offset + ahead});
    for (Program::Loop& loop : chain.loops) loop.strides.push_back(loop.strides[own]);
    chain.steps.insert(chain.steps.begin(),
                       {ChainCode(ChainOp::kFetch), added, chain.loops[1].strides[own]});
    program.most_operands = std::max(program.most_operands, std::ssize(chain.operands));
    return true;
  }
  return false;
}

}  // namespace

void Prefetcher::AddTo(Program& program, const fusion::Group& group) {
  if (program.tiles.grid.empty()) return;
  std::vector<Stream> streams = FindStreams(group, program);
  double bytes = 0;
  for (const Stream& stream : streams) bytes += stream.bytes;
  // Then what earlier nodes have made is still in the cache.
  if (bytes < kLastCacheBytes) {
    std::erase_if(streams, [&](const Stream& stream) {
      return graph_.ValueAt(stream.base).producer >= 0 || SourceBytes() < kLastCacheBytes;
    });
  }
  const int64_t count = std::ssize(streams);
  const size_t fetched = std::erase_if(
      streams, [&](const Stream& stream) { return FetchInChain(program, stream, count); });
  if (fetched > 0 || program.body.size() < kLongProgram) return;
  for (const Stream& stream : streams) {
    if (!stream.is_serial) continue;
    program.prefetched.push_back(
        {stream.buffer, stream.next_tile, CeilDiv(stream.next_tile, std::ssize(program.body))});
  }
}

double Prefetcher::SourceBytes() {
  if (source_bytes_) return *source_bytes_;
  double bytes = 0;
  for (int32_t number = 0; number < graph_.num_values(); ++number) {
    const KrGraphValue value = graph_.ValueAt(number);
    if (value.producer >= 0 || value.layout.shape == nullptr) continue;
    bytes +=
        static_cast<double>(fusion::CountElements(value.layout) * ItemSize(value.layout.dtype));
  }
  return *(source_bytes_ = bytes);
}

}  // namespace keyrail::cpu
