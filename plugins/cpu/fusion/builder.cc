#include "plugins/cpu/fusion/builder.h"

#include <algorithm>

namespace keyrail::cpu {

Place Builder::Window(Program::Buffer::Kind kind, int64_t index, KrDType dtype,
                      std::vector<int64_t> strides, int64_t offset) {
  for (int64_t& stride : strides) stride *= ItemSize(dtype);
  std::vector<Program::Buffer>& buffers = program_.buffers;
  auto found = std::ranges::find_if(buffers, [&](const Program::Buffer& buffer) {
    return buffer.kind == kind && buffer.index == index && buffer.strides == strides;
  });
  if (found == buffers.end()) found = buffers.insert(found, {kind, index, strides});
  return {static_cast<int>(found - buffers.begin()), dtype, offset * ItemSize(dtype),
          std::move(strides)};
}

Place Builder::NewNumber(const Number& number, KrDType dtype) {
  program_.buffers.push_back({.kind = Program::Buffer::Kind::kNumber, .number = number});
  return {static_cast<int>(program_.buffers.size() - 1), dtype, 0,
          std::vector<int64_t>(tiles_.sizes.size())};
}

Place Builder::NewRegister(KrDType dtype, const AxisList& axes) {
  std::vector<int64_t> strides(tiles_.sizes.size());
  int64_t bytes = ItemSize(dtype);
  for (size_t i = axes.size(); i-- > 0; bytes *= tiles_.extents[axes[i]]) strides[axes[i]] = bytes;
  program_.buffers.push_back({.kind = Program::Buffer::Kind::kRegister, .bytes = OddLines(bytes)});
  return {static_cast<int>(program_.buffers.size() - 1), dtype, 0, std::move(strides)};
}

AxisList Builder::List(AxisSet axes) const {
  AxisList list = tiles_.order;
  std::erase_if(list, [&](int axis) { return !Has(axes, axis) || tiles_.extents[axis] == 1; });
  return list;
}

AxisList Builder::RunAmong(const AxisList& axes, int64_t wanted) const {
  auto first = axes.end();
  for (int64_t length = 1; first != axes.begin() && length < wanted;) {
    length *= tiles_.extents[*--first];
    if (!tiles_.IsWhole(*first)) break;
  }
  return {first, axes.end()};
}

std::optional<int64_t> Builder::StrideAlong(const Place& place, const AxisList& run) const {
  for (size_t i = 1; i < run.size(); ++i) {
    if (place.strides[run[i - 1]] != place.strides[run[i]] * tiles_.extents[run[i]]) return {};
  }
  return run.empty() ? ItemSize(place.dtype) : place.strides[run.back()];
}

bool Builder::IsDense(const Place& place, const AxisList& run) const {
  return StrideAlong(place, run) == ItemSize(place.dtype);
}

Place Builder::Load(const Place& place, KrDType dtype, const AxisList& run, bool may_repeat) {
  const bool repeats = may_repeat && StrideAlong(place, run) == 0;
  if (place.dtype == dtype && (repeats || IsDense(place, run))) return place;
  AxisList axes = List(~AxisSet{0});
  std::erase_if(axes, [&](int axis) {
    return place.strides[axis] == 0 || std::ranges::count(run, axis) > 0;
  });
  if (!repeats) axes.insert(axes.end(), run.begin(), run.end());
  return Gather(place, dtype, axes);
}

Place Builder::Gather(const Place& place, KrDType dtype, const AxisList& axes) {
  const auto [entry, is_new] = gathered_.try_emplace({place, dtype, axes});
  if (!is_new) return entry->second;
  entry->second = NewRegister(dtype, axes);
  Program::Instruction& copy = Copy(entry->second, place, axes);
  const bool is_input = !program_.buffers[place.buffer].strides.empty();
  if (is_input && !tiles_.grid.empty() && place.strides[tiles_.grid.back()] == 0) {
    copy.renewed_by = Only(program_.unit_axis());
    for (const int axis : tiles_.grid) copy.renewed_by |= place.strides[axis] != 0 ? Only(axis) : 0;
  }
  return entry->second;
}

Program::Instruction& Builder::Copy(const Place& to, const Place& from, AxisList axes,
                                    const Program::Clip& clip) {
  std::ranges::sort(axes, std::greater(), [&](int axis) { return to.strides[axis]; });
  Program::Instruction& copy =
      Add(Program::Instruction::Kind::kCopy, {{to, from}}, axes, clip.axis);
  if (clip.axis != kNoAxis) {
    copy.clip = {clip.axis, clip.begin, clip.end, {to.strides[clip.axis], from.strides[clip.axis]}};
  }
  // Its rows follow the source's shortest step, so that both sides use whole cache lines.
  std::vector<Program::Loop>& loops = copy.loops;
  const auto step = [](const Program::Loop& loop) {
    return loop.strides[1] == 0 ? INT64_MAX : std::abs(loop.strides[1]);
  };
  const auto shortest = std::ranges::min_element(loops, {}, step);
  if (shortest > loops.begin() + 1 && loops[0].strides[1] != 0) std::swap(*shortest, loops[1]);
  return copy;
}

Program::Instruction& Builder::Add(Program::Instruction::Kind kind, std::span<const Place> places,
                                   const AxisList& axes, int apart) {
  Program::Instruction& instruction =
      (is_ending_ ? program_.ending : program_.body).emplace_back(Program::Instruction{kind});
  for (const Place& place : places) {
    instruction.operands.push_back({place.buffer, place.dtype, place.offset});
  }
  program_.most_operands = std::max(program_.most_operands, std::ssize(places));
  std::vector<Program::Loop>& loops = instruction.loops;
  for (size_t i = axes.size(); i-- > 0;) {
    const int axis = axes[i];
    const int inner = loops.empty() ? kNoAxis : loops.back().axis;
    const auto follows = [&](const Place& place) {
      return place.strides[axis] == place.strides[inner] * tiles_.extents[inner];
    };
    if (inner != kNoAxis && inner != apart && tiles_.IsWhole(inner) &&
        std::ranges::all_of(places, follows)) {
      loops.back().scale *= tiles_.extents[inner];
      loops.back().axis = axis;
      continue;
    }
    loops.push_back({axis, 1, {}});
    for (const Place& place : places) loops.back().strides.push_back(place.strides[axis]);
  }
  while (loops.size() < 2) {
    loops.push_back({program_.unit_axis(), 1, std::vector<int64_t>(places.size())});
  }
  return instruction;
}

void Builder::AssignRegisters() {
  std::vector<Program::Buffer>& buffers = program_.buffers;
  std::vector<const Program::Instruction*> all;
  for (const auto* list : {&program_.body, &program_.ending}) {
    for (const Program::Instruction& instruction : *list) all.push_back(&instruction);
  }
  std::vector<const Program::Instruction*> last_user(buffers.size());
  for (const Program::Instruction* instruction : all) {
    for (const Program::Operand& used : instruction->operands) last_user[used.buffer] = instruction;
  }
  std::vector<bool> is_placed(buffers.size());
  std::multimap<int64_t, int64_t> idle;  // Offsets, by size.
  for (const Program::Instruction* instruction : all) {
    const bool is_kept = instruction->renewed_by != 0;
    if (is_kept) last_user[instruction->operands[0].buffer] = nullptr;
    for (const Program::Operand& used : instruction->operands) {
      Program::Buffer& buffer = buffers[used.buffer];
      if (buffer.kind != Program::Buffer::Kind::kRegister || is_placed[used.buffer]) continue;
      is_placed[used.buffer] = true;
      if (const auto found = idle.find(buffer.bytes); found != idle.end() && !is_kept) {
        buffer.index = idle.extract(found).mapped();
      } else {
        buffer.index = program_.register_bytes;
        program_.register_bytes += buffer.bytes;
      }
    }
    for (const Program::Operand& used : instruction->operands) {
      if (!is_placed[used.buffer] || last_user[used.buffer] != instruction) continue;
      last_user[used.buffer] = nullptr;
      idle.emplace(buffers[used.buffer].bytes, buffers[used.buffer].index);
    }
  }
}

}  // namespace keyrail::cpu
