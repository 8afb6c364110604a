// Launches the kernel `Map` over operands of any layout. What it computes is up to the caller.
#pragma once

#include "plugins/codegen/kernels/map_interface.h"
#include "plugins/codegen/runtime/launch.h"

namespace keyrail::codegen {

// How the text of a `Compute` of one's own starts.
inline constexpr char kComputeHeading[] =
    "template <typename T, int kFormula>\n"
    "void Compute(const Bits* in, Bits* out, const int64_t* settings, const int64_t* numbers,\n"
    "             Fault fault) {\n";

// N is the most operands that it can have.
template <int N>
class Map {
 public:
  // The template arguments and the parameters of the kernel's `Compute`.
  struct Arithmetic {
    Type type;
    int formula;
    std::span<const int64_t> settings;
    std::span<const int64_t> numbers;
    Describe describe;
    std::string_view definitions;
  };

  // How the kernel shares out the elements.
  struct Plan {
    std::array<int64_t, N> accesses = {};
    int64_t pack = 1;
    int64_t share = 1;
  };

  // The results come first. An input that is absent has no place and the size 0.
  void AddOperand(Place place, int64_t itemsize) {
    places_[count_] = place;
    sizes_[count_++] = itemsize;
  }
  // Strides are in bytes, in the order of the operands.
  void AddAxis(const strided::Axis<N>& axis) { nest_.Push(axis); }

  // Call it once. `work` is as for a Launch.
  void Run(const Queue& queue, int results, const Arithmetic& arithmetic, int64_t work) {
    Arrange();
    Nest<N> outer;
    // Each position of the loops that do not fit is a launch, so those are the shortest.
    while (nest_.rank() > kMaxRank) {
      int shortest = 0;
      for (int i = 1; i + 1 < nest_.rank(); ++i) {
        if (nest_[i].size < nest_[shortest].size) shortest = i;
      }
      outer.Push(nest_.Take(shortest));
    }
    for (int64_t i = 0; i < outer.count(); ++i) {
      std::array<Place, N> places = places_;
      const auto offsets = outer.OffsetsAt(i);
      for (int k = 0; k < count_; ++k) {
        places[k].offset += offsets[k];
        places[k].alignment_bits += offsets[k];
      }
      RunNest(queue, places, results, arithmetic, work);
    }
  }

  // These two are for a caller that launches a kernel of its own around `Map`.
  const Nest<N>& Arrange() {
    nest_.SortBy(0);
    nest_.Coalesce();
    return nest_;
  }
  Plan PlanFor(const Queue& queue, int64_t work) const { return PlanAt(queue, places_, work); }

 private:
  // A thread of a CPU takes enough elements to repay starting it.
  static constexpr int64_t kLeastShare = 1 << 13;
  static constexpr int64_t kSharesPerUnit = 4;

  Plan PlanAt(const Queue& queue, const std::array<Place, N>& places, int64_t work) const {
    const Dialect& dialect = queue.dialect();
    Plan plan;
    if (queue.Specializes(work) && nest_.rank() > 0) {
      if (!dialect.is_serial()) plan.pack = PackOf(places[0]);
      for (int k = 0; k < count_; ++k) {
        plan.accesses[k] =
            dialect.is_serial() ? SerialAccess(places, k) : PackAccess(places[k], k, plan.pack);
      }
    }
    plan.share = dialect.is_serial()
                     ? std::max(kLeastShare, CeilDiv(nest_.count(), kSharesPerUnit * dialect.units))
                     : plan.pack;
    return plan;
  }

  void RunNest(const Queue& queue, const std::array<Place, N>& places, int results,
               const Arithmetic& arithmetic, int64_t work) const {
    const int64_t count = nest_.count();
    const auto [accesses, pack, share] = PlanAt(queue, places, work);
    Launch(queue, "Map", {arithmetic.type, arithmetic.formula, results, count_ - results, pack},
           work)
        .Define(arithmetic.definitions)
        .Number("count", count)
        .Number("share", share)
        .Buffers("operands", std::span(places).first(count_))
        .Loops("loops", nest_, count_)
        .Hints("sizes", std::span(sizes_).first(count_))
        .Hints("accesses", std::span(accesses).first(count_))
        .Hints("settings", arithmetic.settings)
        .Numbers("numbers", arithmetic.numbers)
        .Check("fault", arithmetic.describe)
        .RunThreads(CeilDiv(count, share));
  }

  const strided::Axis<N>& line() const { return nest_[nest_.rank() - 1]; }

  Access SerialAccess(const std::array<Place, N>& places, int k) const {
    if (line().strides[k] == 0) return kFixedAccess;
    if (line().strides[k] != sizes_[k]) return kStridedAccess;
    // Unless it can see this, a compiler finds an overlap, and does not use vectors.
    bool is_in_place = k > 0 && places[k] == places[0];
    for (int i = 0; i < nest_.rank(); ++i)
      is_in_place &= nest_[i].strides[k] == nest_[i].strides[0];
    return is_in_place ? kInPlaceAccess : kDenseAccess;
  }

  // 1 unless the first result can be written in packs.
  int64_t PackOf(const Place& result) const {
    int64_t widest = 1;
    for (int k = 0; k < count_; ++k) {
      if (line().strides[k] == sizes_[k]) widest = std::max(widest, sizes_[k]);
    }
    const int64_t pack = kPackBytes / widest;
    return PackAccess(result, 0, pack) == kDenseAccess ? pack : 1;
  }

  Access PackAccess(const Place& place, int k, int64_t pack) const {
    if (pack == 1 || sizes_[k] == 0) return kFixedAccess;
    // Where the operand's rows lie end to end, a pack may span them.
    int outer = nest_.rank() - 1;
    int64_t run = line().size;
    while (outer > 0 && nest_[outer - 1].strides[k] == line().strides[k] * run) {
      run *= nest_[--outer].size;
    }
    if (outer > 0 && run % pack != 0) return kScatteredAccess;
    if (line().strides[k] == 0) return kFixedAccess;
    uint64_t misfit = place.alignment_bits;
    for (int i = 0; i < outer; ++i) misfit |= nest_[i].strides[k];
    const bool is_dense = line().strides[k] == sizes_[k] && misfit % (sizes_[k] * pack) == 0;
    return is_dense ? kDenseAccess : kStridedAccess;
  }

  Nest<N> nest_;
  std::array<Place, N> places_;
  std::array<int64_t, N> sizes_ = {};
  int count_ = 0;
};

}  // namespace keyrail::codegen
