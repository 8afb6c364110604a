#include "plugins/cpu/fusion/assemble.h"

#include <algorithm>
#include <array>

#include "plugins/cpu/common/tiling.h"
#include "plugins/cpu/fusion/builder.h"
#include "plugins/cpu/fusion/shorten_chain.h"

namespace keyrail::cpu {
namespace {

using fusion::kNoStage;

// A chain takes several short rows at once, but each has to fill a vector.
constexpr int64_t kShortChainRow = 16;

// The same operator with its operands exchanged.
std::optional<ChainOp> Reversed(ChainOp op) {
  if (op == ChainOp::kAdd || op == ChainOp::kMultiply) return op;
  if (op == ChainOp::kSubtract) return ChainOp::kSubtractFrom;
  if (op == ChainOp::kDivide) return ChainOp::kDivideInto;
  return {};
}

class Assembler {
  using Kind = Program::Instruction::Kind;

 public:
  Assembler(const fusion::Group& group, Methods methods, Program& program)
      : stages_(group.stages),
        methods_(methods),
        program_(program),
        builder_(program),
        homes_(methods.size()),
        last_readers_(methods.size(), kNoStage) {}

  void Run() {
    const auto count = static_cast<int>(stages_.size());
    for (int index = 0; index < count; ++index) {
      program_.work += program_.tiles.Area(stages_[index].axes) * methods_[index]->cost;
      for (const fusion::Access& access : stages_[index].operands) {
        if (access.source != kNoStage) last_readers_[access.source] = index;
      }
    }
    std::vector<bool> is_absorbed(count);
    for (int index = 0; index < count; ++index) {
      for (int k = CountAbsorbed(index); k > 0; --k) is_absorbed[index - k] = true;
    }
    for (int index = 0, end = 0; index < count; index = end) {
      end = index + 1;
      if (is_absorbed[index]) continue;
      if (methods_[index]->chain) {
        while (end < count && !is_absorbed[end] && ExtendsChain(index, end)) ++end;
        AddChain(index, end);
      } else {
        AddStage(index);
      }
    }
    for (const int index : late_stores_) Store(index);
    builder_.AssignRegisters();
  }

 private:
  // The steps of a chain so far.
  struct Chain {
    int begin;
    int end;
    AxisList axes;
    AxisList run;
    std::vector<Place> matrices;
    std::vector<ChainStep> steps;
    std::array<int, kSavedBlocks> saved;  // The stage whose value each has.
    std::vector<int> stored_last;         // Stages.
  };

  KrDType DTypeAt(int index) const { return stages_[index].operation->layout.dtype; }
  AxisList ResultAxes(int index) const { return builder_.List(stages_[index].result_axes); }

  Place Read(const fusion::Access& access) {
    if (access.source == kNoStage) {
      return builder_.Window(Program::Buffer::Kind::kTensor, access.value, access.dtype,
                             access.strides, access.offset);
    }
    const Place& home = homes_[access.source];
    Place place = home;
    for (const fusion::Access::Slice& slice : access.slices) place.strides[slice.source_axis] = 0;
    for (const fusion::Access::Slice& slice : access.slices) {
      const int64_t stride = home.strides[slice.source_axis];
      place.offset += slice.start * stride;
      if (slice.axis != kNoAxis) place.strides[slice.axis] = slice.step * stride;
    }
    return place;
  }

  Place Read(int index, const Method::Input& input) {
    if (input.operand < 0) return builder_.NewNumber(input.number, input.wanted);
    return Read(stages_[index].operands[input.operand]);
  }

  Place ResultOf(int index) {
    const fusion::Stage& stage = stages_[index];
    return builder_.Window(Program::Buffer::Kind::kTensor, stage.operation->result, DTypeAt(index),
                           stage.strides);
  }

  // Whether a loop along `run` can write to the stage's result once the stage `done` has run.
  bool CanStore(int index, int done, const AxisList& run) {
    const fusion::Stage& stage = stages_[index];
    return stage.is_stored && stage.stored_after <= done && builder_.IsDense(ResultOf(index), run);
  }

  void Store(int index) { builder_.Copy(ResultOf(index), homes_[index], ResultAxes(index)); }

  // Takes a value from where a loop left it to its own dtype, and to the result if it has one.
  void Settle(int index, const Place& computed) {
    const fusion::Stage& stage = stages_[index];
    homes_[index] = computed;
    if (computed.dtype != DTypeAt(index) && (last_readers_[index] != kNoStage || stage.is_stored)) {
      const bool is_direct = last_readers_[index] == kNoStage && CanStore(index, index, {});
      if (!is_direct) homes_[index] = builder_.Gather(computed, DTypeAt(index), ResultAxes(index));
    }
    if (!stage.is_stored || homes_[index] == ResultOf(index)) return;
    stage.stored_after > index ? late_stores_.push_back(index) : Store(index);
  }

  // Where a loop along `run` is to write, once the stage `done` has run.
  Place Target(int index, int done, const AxisList& axes, const AxisList& run) {
    const KrDType dtype = methods_[index]->computed;
    const bool is_direct = dtype == DTypeAt(index) && CanStore(index, done, run);
    return is_direct ? ResultOf(index) : builder_.NewRegister(dtype, axes);
  }

  void AddStage(int index) {
    const Operation::Kind kind = stages_[index].operation->kind;
    if (kind == Operation::Kind::kReduction) return AddReduction(index);
    if (kind == Operation::Kind::kRow) return AddRows(index);
    if (methods_[index]->loop != nullptr) return AddMap(index);
    const fusion::Stage& stage = stages_[index];
    const AxisList axes = ResultAxes(index);
    const bool is_read = last_readers_[index] != kNoStage;
    const Place to = Target(index, index, axes, builder_.RunAmong(axes, is_read ? kShortRow : 0));
    if (kind == Operation::Kind::kJoin) {
      for (const fusion::Access& piece : stage.operands) {
        if (piece.begin == piece.end) continue;
        builder_.Copy(to, Read(piece), axes, {stage.along[0], piece.begin, piece.end});
      }
    } else {
      builder_.Copy(to, Read(index, methods_[index]->inputs[0]), axes);
    }
    Settle(index, to);
  }

  void AddMap(int index) {
    const Method& method = *methods_[index];
    const AxisList axes = ResultAxes(index);
    const AxisList run = builder_.RunAmong(axes, kShortRow);
    const bool is_norm = !method.norm_parameters.empty();
    std::vector<Place> places = {Target(index, index, axes, run)};
    for (const Method::Input& input : method.inputs) {
      places.push_back(builder_.Load(Read(index, input), input.wanted, run, !is_norm));
    }
    if (is_norm) {
      const int64_t channels = stages_[index].operation->layout.shape[1];
      const int64_t offset = program_.factor_bytes;
      program_.norms.push_back({method.norm_parameters, method.computed, channels, offset});
      program_.factor_bytes += 3 * channels * int64_t{sizeof(double)};
      for (int k = 0; k < 3; ++k) {
        const Place factor =
            builder_.Window(Program::Buffer::Kind::kFactors, offset, method.computed,
                            stages_[index].parameter_strides, k * channels);
        places.push_back(builder_.Load(factor, method.computed, run));
      }
    }
    Program::Instruction& instruction = builder_.Add(Kind::kMap, places, axes);
    instruction.map = method.loop;
    for (size_t k = 1; k < places.size(); ++k) {
      instruction.repeated |= (instruction.loops[0].strides[k] == 0 ? 1U : 0U) << (k - 1);
    }
    Settle(index, places[0]);
  }

  void AddRows(int index) {
    const Method& method = *methods_[index];
    const AxisList& row = stages_[index].along;
    AxisList axes = ResultAxes(index);
    std::erase_if(axes, [&](int axis) { return std::ranges::count(row, axis) > 0; });
    axes.insert(axes.end(), row.begin(), row.end());
    // The loop cannot write over what it reads.
    std::vector<Place> places = {Target(index, index - 1, axes, row)};
    uint32_t given = 0;
    for (size_t k = 0; k < method.inputs.size(); ++k) {
      if (method.inputs[k].operand < 0) continue;
      places.push_back(builder_.Load(Read(index, method.inputs[k]), method.computed, row, false));
      given |= 1U << k;
    }
    Program::Instruction& instruction = builder_.Add(Kind::kRow, places, axes, row.front());
    instruction.row = method.row;
    instruction.eps = method.eps;
    instruction.given = given;
    Settle(index, places[0]);
  }

  // Whether only the next stage needs its value, and takes it as it is.
  bool OnlyFeedsNext(int index) const {
    if (index < 0) return false;
    const fusion::Stage& next = stages_[index + 1];
    const auto is_plain = [&](const fusion::Access& access) {
      return access.source == index && access.slices.empty();
    };
    return !stages_[index].is_stored && last_readers_[index] == index + 1 &&
           stages_[index].axes == next.axes && DTypeAt(index) == DTypeAt(index + 1) &&
           std::ranges::all_of(next.operands, is_plain);
  }

  // How many of the stages before it a sum computes in its own loop: a product, or the square of a
  // difference.
  int CountAbsorbed(int index) const {
    const Method& method = *methods_[index];
    if (stages_[index].operation->kind != Operation::Kind::kReduction || method.order ||
        method.fold != Fold::kSum || method.fold_loops != nullptr || !OnlyFeedsNext(index - 1)) {
      return 0;
    }
    const std::optional<ChainOp> term = methods_[index - 1]->chain;
    if (term == ChainOp::kSquare && OnlyFeedsNext(index - 2) &&
        methods_[index - 2]->chain == ChainOp::kSubtract) {
      return 2;
    }
    return term == ChainOp::kSquare || term == ChainOp::kMultiply ? 1 : 0;
  }

  // The inputs as the fold's loop takes them. `terms` and `kept` are their axes.
  std::vector<Place> LoadTerms(int index, const AxisList& terms, const AxisList& kept) {
    const Method& method = *methods_[index];
    const bool by_rows = program_.tiles.folds[index].by_rows;
    const AxisList run = by_rows ? terms : builder_.RunAmong(kept, kShortChainRow);
    AxisList axes = kept;
    axes.insert(by_rows ? axes.end() : axes.end() - std::ssize(run), terms.begin(), terms.end());
    const auto arrange = [&](const Place& place) {
      const bool has_runs = builder_.IsDense(place, run) || builder_.StrideAlong(place, run) == 0;
      return has_runs && builder_.StrideAlong(place, terms)
                 ? place
                 : builder_.Gather(place, place.dtype, axes);
    };
    const int absorbed = CountAbsorbed(index);
    const int first = index - absorbed;
    Place a = Read(first, methods_[first]->inputs[0]);
    if (absorbed == 0) {
      for (const KrDType dtype : {method.inputs[0].wanted, method.computed}) {
        if (a.dtype != dtype) a = builder_.Gather(a, dtype, axes);
      }
      return {builder_.IsDense(a, run) ? arrange(a) : builder_.Gather(a, a.dtype, axes)};
    }
    Place b =
        methods_[first]->chain == ChainOp::kSquare ? a : Read(first, methods_[first]->inputs[1]);
    if (builder_.StrideAlong(a, run) == 0) std::swap(a, b);
    return {arrange(builder_.Load(a, method.computed, run, /*may_repeat=*/false)),
            arrange(builder_.Load(b, method.computed, run))};
  }

  void AddReduction(int index) {
    const Method& method = *methods_[index];
    const fusion::Stage& stage = stages_[index];
    const Tiles& tiles = program_.tiles;
    const FoldOrder& order = tiles.folds[index];
    const AxisList kept = ResultAxes(index);
    AxisList terms = order.axes;
    std::erase_if(terms, [&](int axis) { return tiles.extents[axis] == 1; });
    int64_t count = 1;
    for (const int axis : order.axes) count *= tiles.sizes[axis];
    const bool locates = Locates(method.fold);
    const bool is_one_leaf = count <= order.depth && !locates;

    std::vector<Place> places = LoadTerms(index, terms, kept);
    const auto number = static_cast<int>(program_.foldings.size());
    const FoldLoops* loops = method.fold_loops != nullptr
                                 ? method.fold_loops
                                 : &program_.loops->fold(method.fold, method.computed);
    Program::Folding& folding = program_.foldings.emplace_back(
        Program::Folding{loops, order, locates, is_one_leaf, tiles.Area(stage.result_axes)});
    for (size_t k = 0; k < places.size(); ++k) {
      folding.term_strides[k] = *builder_.StrideAlong(places[k], terms);
    }
    if (const int absorbed = CountAbsorbed(index)) {
      const PairTerm term = absorbed == 1 ? PairTerm::kProduct : PairTerm::kSquaredGap;
      folding.pairs = FindPairSumLoop(*program_.loops, method.computed, term, order.by_rows);
    }
    const Place out = builder_.NewRegister(locates ? KR_DTYPE_INT64 : method.computed, kept);
    places.insert(places.begin(), out);
    Program::Instruction& fold = builder_.Add(Kind::kFold, places, kept);
    fold.fold = number;
    fold.loops.insert(fold.loops.begin() + 1,
                      {program_.unit_axis(), 1, std::vector<int64_t>(places.size())});

    builder_.SetEnding(tiles.Area(stage.axes & ~stage.result_axes) < count);
    if (!is_one_leaf) builder_.Add(Kind::kCollapse, {{out}}, {}).fold = number;
    if (method.average) {
      const Place divisor = builder_.NewNumber(NumberOf(kr_int(count), out.dtype), out.dtype);
      Program::Instruction& divide = builder_.Add(Kind::kMap, {{out, out, divisor}}, kept);
      divide.map = program_.loops->map(Map::kDivide, out.dtype);
      divide.repeated = 0b10;
    }
    Settle(index, out);
    builder_.SetEnding(false);
  }

  bool ExtendsChain(int begin, int index) const {
    const auto is_moved = [&](const fusion::Access& access) {
      return access.source >= begin && !access.slices.empty();
    };
    return methods_[index]->chain && stages_[index].axes == stages_[begin].axes &&
           DTypeAt(index) == DTypeAt(begin) &&
           std::ranges::none_of(stages_[index].operands, is_moved);
  }

  static void Step(Chain& chain, ChainOp op, const Place& place) {
    auto found = std::ranges::find(chain.matrices, place);
    if (found == chain.matrices.end()) found = chain.matrices.insert(found, place);
    const bool repeats = !chain.run.empty() && place.strides[chain.run.back()] == 0;
    chain.steps.push_back({ChainCode(op, repeats ? ChainOperand::kRepeated : ChainOperand::kRuns),
                           static_cast<int32_t>(found - chain.matrices.begin())});
  }

  // With the value of one of the chain's own stages.
  void Step(Chain& chain, ChainOp op, int source) const {
    const auto block = std::ranges::find(chain.saved, source);
    if (block == chain.saved.end()) return Step(chain, op, homes_[source]);
    chain.steps.push_back(
        {ChainCode(op, ChainOperand::kSaved), static_cast<int32_t>(block - chain.saved.begin())});
  }

  // Puts away the value that the block has just been given.
  void Keep(Chain& chain, int index, bool is_read_again) {
    const bool is_stored = stages_[index].is_stored;
    if (CanStore(index, index, chain.run)) {
      return Step(chain, ChainOp::kStore, homes_[index] = ResultOf(index));
    }
    const bool is_stored_last = CanStore(index, chain.end - 1, chain.run);
    if (is_stored_last) chain.stored_last.push_back(index);
    const bool outlives = last_readers_[index] >= chain.end || (is_stored && !is_stored_last);
    if (!outlives && !is_read_again && !is_stored) return;
    const auto block = std::ranges::find_if(chain.saved, [&](int holder) {
      return holder == kNoStage || (last_readers_[holder] <= index && !stages_[holder].is_stored);
    });
    if (outlives || block == chain.saved.end()) {
      homes_[index] = builder_.NewRegister(DTypeAt(index), chain.axes);
    } else {
      *block = index;
    }
    Step(chain, ChainOp::kStore, index);
    if (is_stored && !is_stored_last) late_stores_.push_back(index);
  }

  void AddToChain(Chain& chain, int index) {
    const Method& method = *methods_[index];
    const auto source_of = [&](int k) {
      const int operand = method.inputs[k].operand;
      const int source = operand < 0 ? kNoStage : stages_[index].operands[operand].source;
      return source >= chain.begin ? source : kNoStage;
    };
    const auto step = [&](ChainOp op, int k) {
      if (source_of(k) != kNoStage) return Step(chain, op, source_of(k));
      Step(chain, op, builder_.Load(Read(index, method.inputs[k]), method.computed, chain.run));
    };
    const auto is_in_block = [&](int k) {
      return index > chain.begin && source_of(k) == index - 1;
    };
    ChainOp op = *method.chain;
    const bool is_binary = op < ChainOp::kStore;
    const bool is_same_twice =
        op == ChainOp::kMultiply && source_of(0) != kNoStage && source_of(0) == source_of(1);
    const bool reverses = is_binary && !is_in_block(0) && is_in_block(1) && Reversed(op);
    const bool has_operand = is_binary && !is_same_twice;
    const int first = reverses ? 1 : 0;
    if (reverses) op = *Reversed(op);
    if (index > chain.begin) {
      Keep(chain, index - 1,
           last_readers_[index - 1] > index || (has_operand && is_in_block(1 - first)));
    }
    if (!is_in_block(first)) step(ChainOp::kLoad, first);
    if (has_operand) return step(op, 1 - first);
    chain.steps.push_back({ChainCode(is_same_twice ? ChainOp::kSquare : op)});
  }

  void AddChain(int begin, int end) {
    Chain chain = {begin, end, ResultAxes(begin)};
    chain.run = builder_.RunAmong(chain.axes, kShortChainRow);
    chain.saved.fill(kNoStage);
    for (int index = begin; index < end; ++index) AddToChain(chain, index);
    Keep(chain, end - 1, /*is_read_again=*/false);
    for (const int index : chain.stored_last) {
      Step(chain, ChainOp::kLoad, index);
      Step(chain, ChainOp::kStore, ResultOf(index));
    }
    Program::Instruction& instruction = builder_.Add(Kind::kChain, chain.matrices, chain.axes);
    for (ChainStep& step : chain.steps) {
      if (step.index < std::ssize(chain.matrices)) {
        step.row_stride = instruction.loops[1].strides[step.index];
      }
    }
    chain.steps.push_back({ChainCode(ChainOp::kEnd)});
    instruction.steps = ShortenChain(chain.steps);
    instruction.chain = FindChainLoop(*program_.loops, DTypeAt(begin));
  }

  std::span<const fusion::Stage> stages_;
  Methods methods_;
  Program& program_;
  Builder builder_;
  std::vector<Place> homes_;  // By stage: where later instructions read its value.
  std::vector<int> last_readers_;
  std::vector<int>
      late_stores_;  // Stages whose results may lie on inputs that were yet to be read.
};

}  // namespace

Program Assemble(const fusion::Group& group, Methods methods, Tiles tiles) {
  Program program = {.tiles = std::move(tiles)};
  Assembler(group, methods, program).Run();
  return program;
}

}  // namespace keyrail::cpu
