// Adds instructions to a Program, in terms of where tiles lie.
#pragma once

#include <compare>
#include <map>

#include "plugins/cpu/fusion/program.h"

namespace keyrail::cpu {

// Where the elements of a tile are.
struct Place {
  auto operator<=>(const Place&) const = default;

  int buffer = -1;
  KrDType dtype = KR_DTYPE_NONE;
  int64_t offset = 0;
  std::vector<int64_t> strides;  // In bytes, by axis.
};

// From the outermost. It leaves out those along which a tile has one position.
using AxisList = std::vector<int>;

class Builder {
 public:
  explicit Builder(Program& program) : program_(program), tiles_(program.tiles) {}

  // `strides` and `offset` count elements.
  Place Window(Program::Buffer::Kind kind, int64_t index, KrDType dtype,
               std::vector<int64_t> strides, int64_t offset = 0);
  Place NewNumber(const Number& number, KrDType dtype);
  Place NewRegister(KrDType dtype, const AxisList& axes);

  AxisList List(AxisSet axes) const;
  // The last of `axes`, and those before it if that makes a run of `wanted` elements.
  AxisList RunAmong(const AxisList& axes, int64_t wanted) const;
  // Whether one loop can step along all of `run`. Gives its stride.
  std::optional<int64_t> StrideAlong(const Place& place, const AxisList& run) const;
  bool IsDense(const Place& place, const AxisList& run) const;

  // The same elements in a dtype, and dense along `run` or repeated along it. It gathers or
  // converts them if it has to, once for all who ask.
  Place Load(const Place& place, KrDType dtype, const AxisList& run, bool may_repeat = true);
  // A dense copy, whose axes are in that order.
  Place Gather(const Place& place, KrDType dtype, const AxisList& axes);
  Program::Instruction& Copy(const Place& to, const Place& from, AxisList axes,
                             const Program::Clip& clip = {});

  // Merges the axes into as few loops as it can. `apart` is never merged with the one before it.
  // The reference lasts until the next instruction.
  Program::Instruction& Add(Program::Instruction::Kind kind, std::span<const Place> places,
                            const AxisList& axes, int apart = kNoAxis);

  // Whether instructions go to the program's ending.
  void SetEnding(bool is_ending) { is_ending_ = is_ending; }

  // Each register so far has one value. Those that are not live together now share memory.
  void AssignRegisters();

 private:
  Program& program_;
  const Tiles& tiles_;
  bool is_ending_ = false;
  std::map<std::tuple<Place, KrDType, AxisList>, Place> gathered_;
};

}  // namespace keyrail::cpu
