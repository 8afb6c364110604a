// Turns stages into a Program.
#include <algorithm>
#include <map>

#include "plugins/cpu/fusion/program.h"

namespace keyrail::cpu {
namespace {

using Place = Program::Place;
using Instruction = Program::Instruction;

// Of one tile of the widest dtype. A few of them fit the first-level cache.
constexpr int64_t kTileBytes = 4 << 10;

class Assembler {
 public:
  Assembler(GraphView graph, std::span<const Stage> stages, Program& program)
      : graph_(graph),
        stages_(stages),
        program_(program),
        shape_(graph.ValueAt(stages.back().result).layout) {}

  void Run() {
    AddTensors();
    CutIntoTiles();
    auto norm = program_.norms.begin();
    for (const Stage& stage : stages_) {
      Add(stage, stage.norm_parameters.empty() ? nullptr : &*norm++);
      program_.cost += stage.cost;
    }
    for (const auto& [to, from] : late_stores_) Copy(to, from);
    AssignRegisters();
    ChoosePrefetched();
  }

 private:
  bool IsInput(int32_t value) const { return value != kNoValue && !Makes(stages_, value); }

  // Gives the index of a new tensor, which takes no steps yet.
  int32_t AddTensor(int32_t value) {
    program_.tensors.push_back(value);
    return static_cast<int32_t>(program_.tensors.size() - 1);
  }

  void AddValue(int32_t value) {
    if (memory_.contains(value)) return;
    const KrLayout layout = graph_.ValueAt(value).layout;
    const int32_t index = AddTensor(value);
    memory_[value] = {Place::Kind::kTensor, layout.dtype, index};
    for (int i = 1; i <= std::min(layout.ndim, shape_.ndim); ++i) {
      if (layout.shape[layout.ndim - i] == 1) continue;
      axes_[shape_.ndim - i].strides[index] =
          layout.strides[layout.ndim - i] * ItemSize(layout.dtype);
    }
  }

  // The last result comes first, since the first tensor decides the order of the axes.
  void AddTensors() {
    for (int i = 0; i < shape_.ndim; ++i) axes_.push_back({shape_.shape[i], {}});
    for (size_t i = stages_.size(); i-- > 0;) {
      if (stages_[i].last_use > stages_.back().node) AddValue(stages_[i].result);
    }
    for (const Stage& stage : stages_) {
      widest_ = std::max(widest_, ItemSize(stage.computed));
      for (const Stage::Input& input : stage.inputs) {
        widest_ = std::max(widest_, ItemSize(input.wanted));
        if (IsInput(input.value)) AddValue(input.value);
      }
      if (stage.norm_parameters.empty()) continue;
      program_.norms.push_back({stage.norm_parameters, stage.computed, shape_.shape[1],
                                static_cast<int>(program_.tensors.size())});
      for (int k = 0; k < 3; ++k) axes_[1].strides[AddTensor(kNoValue)] = ItemSize(stage.computed);
    }
  }

  void CutIntoTiles() {
    Nest<kMostFusedTensors> nest;
    for (const auto& axis : axes_) nest.Push(axis);
    auto& plane = program_.plane.emplace(nest);
    plane.Cut(kTileBytes / widest_);
    for (int i = 0; i < nest.rank(); ++i) program_.outer.push_back(nest[i]);
    // The extra line keeps the registers from meeting in the same sets of the cache.
    program_.register_bytes =
        (CeilDiv(plane.width * plane.height * widest_, kCacheLine) + 1) * kCacheLine;
  }

  bool IsRepeated(Place place) const {
    return place.kind == Place::Kind::kNumber ||
           (place.kind == Place::Kind::kTensor && program_.plane->cols.strides[place.index] == 0);
  }

  // Whether a whole tile of it is one dense run, or one element, given that each row is.
  bool HasJoinedRows(Place place) const {
    const auto& plane = *program_.plane;
    if (place.kind != Place::Kind::kTensor || plane.height == 1) return true;
    const int64_t row_stride = plane.rows.strides[place.index];
    if (IsRepeated(place)) return row_stride == 0;
    return plane.across == 1 && row_stride == plane.width * ItemSize(place.dtype);
  }

  bool SuitsLoop(Place place, KrDType wanted, bool may_repeat) const {
    if (place.dtype != wanted) return false;
    if (place.kind != Place::Kind::kTensor) return true;
    const auto& plane = *program_.plane;
    const bool has_runs =
        IsRepeated(place) ? may_repeat : plane.cols.strides[place.index] == ItemSize(wanted);
    return has_runs && (plane.width >= kShortRow || HasJoinedRows(place));
  }

  Place NewRegister(KrDType dtype) { return {Place::Kind::kRegister, dtype, num_virtual_++}; }

  Place Copy(Place to, Place from) {
    program_.instructions.push_back({.num_inputs = 1, .out = to, .in = {from}});
    return to;
  }

  Place Find(const Stage::Input& input) {
    if (input.value != kNoValue) {
      return IsInput(input.value) ? memory_.at(input.value) : made_.at(input.value);
    }
    program_.numbers.push_back(input.number);
    return {Place::Kind::kNumber, input.wanted, static_cast<int32_t>(program_.numbers.size() - 1)};
  }

  // Gathers or converts it if a loop cannot read it as it is, once for all stages.
  Place Load(Place place, KrDType wanted, bool may_repeat = true) {
    if (SuitsLoop(place, wanted, may_repeat)) return place;
    const auto [entry, is_new] = loaded_.try_emplace({place.kind, place.index, wanted});
    if (is_new) entry->second = Copy(NewRegister(wanted), place);
    return entry->second;
  }

  // A result may lie on an input of its dtype, so it must not be stored while one is yet to be
  // read.
  bool IsReadLater(const Stage& stage, KrDType dtype) const {
    for (const Stage& later : stages_.subspan(&stage - stages_.data() + 1)) {
      for (const Stage::Input& input : later.inputs) {
        if (IsInput(input.value) && memory_.at(input.value).dtype == dtype) return true;
      }
    }
    return false;
  }

  void Add(const Stage& stage, const Program::Norm* norm) {
    const KrDType dtype = graph_.ValueAt(stage.result).layout.dtype;
    const auto result = memory_.find(stage.result);
    const bool is_stored = result != memory_.end();
    const bool is_early = is_stored && IsReadLater(stage, dtype);
    const bool is_direct = is_stored && !is_early && SuitsLoop(result->second, dtype, false);
    const Place home = is_direct ? result->second : NewRegister(dtype);
    made_[stage.result] = home;
    if (stage.loop == nullptr) {
      Copy(home, Find(stage.inputs[0]));
    } else if (stage.computed == dtype) {
      AddLoop(stage, norm, home);
    } else {
      const Place wide = NewRegister(stage.computed);
      AddLoop(stage, norm, wide);
      Copy(home, wide);
    }
    if (is_early) {
      late_stores_.emplace_back(result->second, home);
    } else if (is_stored && !is_direct) {
      Copy(result->second, home);
    }
  }

  void AddLoop(const Stage& stage, const Program::Norm* norm, Place out) {
    Instruction instruction = {.loop = stage.loop, .by_row = !HasJoinedRows(out), .out = out};
    const auto add_input = [&](Place place) {
      instruction.by_row |= !HasJoinedRows(place);
      instruction.repeated |= (IsRepeated(place) ? 1U : 0U) << instruction.num_inputs;
      instruction.in[instruction.num_inputs++] = place;
    };
    for (const Stage::Input& input : stage.inputs) {
      add_input(Load(Find(input), input.wanted, /*may_repeat=*/norm == nullptr));
    }
    for (int k = 0; norm != nullptr && k < 3; ++k) {
      add_input(Load({Place::Kind::kTensor, norm->dtype, norm->first_tensor + k}, norm->dtype));
    }
    program_.instructions.push_back(instruction);
  }

  // Each register so far is written once. Those that are not live together become one.
  void AssignRegisters() {
    std::vector<const Instruction*> last_reader(num_virtual_);
    for (const Instruction& instruction : program_.instructions) {
      for (const Place& in : std::span(instruction.in, instruction.num_inputs)) {
        if (in.kind == Place::Kind::kRegister) last_reader[in.index] = &instruction;
      }
    }
    std::vector<int32_t> assigned(num_virtual_);
    std::vector<int32_t> idle;
    for (Instruction& instruction : program_.instructions) {
      Place& out = instruction.out;
      std::vector<int32_t> idle_afterwards;
      for (Place& in : std::span(instruction.in, instruction.num_inputs)) {
        if (in.kind != Place::Kind::kRegister) continue;
        if (last_reader[in.index] == &instruction) {
          last_reader[in.index] = nullptr;
          const bool in_place = instruction.loop && ItemSize(in.dtype) == ItemSize(out.dtype);
          (in_place ? idle : idle_afterwards).push_back(assigned[in.index]);
        }
        in.index = assigned[in.index];
      }
      if (out.kind == Place::Kind::kRegister) {
        if (idle.empty()) idle.push_back(program_.num_registers++);
        const bool is_read = last_reader[out.index] != nullptr;
        out.index = assigned[out.index] = idle.back();
        if (is_read) idle.pop_back();
      }
      idle.insert(idle.end(), idle_afterwards.begin(), idle_afterwards.end());
    }
  }

  // Memory would lie idle while a long program works in the cache. A short one keeps it busy.
  void ChoosePrefetched() {
    constexpr size_t kLongProgram = 4;
    constexpr int64_t kCachedElements = 1 << 18;
    const int64_t elements = Product(Sizes(shape_.shape, shape_.ndim)).raw();
    if (program_.instructions.size() < kLongProgram || elements < kCachedElements) return;
    for (const auto& [value, place] : memory_) {
      if (SuitsLoop(place, place.dtype, /*may_repeat=*/false) && HasJoinedRows(place)) {
        program_.prefetched.push_back(place.index);
      }
    }
  }

  GraphView graph_;
  std::span<const Stage> stages_;
  Program& program_;
  KrLayout shape_;
  std::vector<Axis<kMostFusedTensors>> axes_;
  int widest_ = 1;
  int32_t num_virtual_ = 0;
  std::map<int32_t, Place> memory_;  // By value: the inputs and the results.
  std::map<int32_t, Place> made_;    // By value: where later stages read it.
  std::map<std::tuple<Place::Kind, int32_t, KrDType>, Place> loaded_;
  std::vector<std::pair<Place, Place>> late_stores_;
};

}  // namespace

Program::Program(GraphView graph, std::span<const Stage> stages) {
  Assembler(graph, stages, *this).Run();
}

}  // namespace keyrail::cpu
