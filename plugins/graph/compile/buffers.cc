#include "plugins/graph/compile/buffers.h"

#include <algorithm>
#include <numeric>

#include "plugins/graph/passes/calls.h"

namespace keyrail::graph {
namespace {

bool IsRowMajorAndFilled(const KrLayout& layout) {
  double count = 1;
  for (int i = layout.ndim; i-- > 0; count *= static_cast<double>(layout.shape[i])) {
    if (layout.shape[i] != 1 && static_cast<double>(layout.strides[i]) != count) return false;
  }
  return count > 0;
}

class BufferFinder {
 public:
  BufferFinder(Draft& draft, const std::vector<int32_t>& deaths)
      : draft_(draft), concrete_(draft.concrete), deaths_(deaths), owners_(deaths.size()) {
    found_.of_base.resize(deaths.size(), kNobody);
    std::iota(owners_.begin(), owners_.end(), 0);
    for (ValueId id = 0; id < std::ssize(deaths); ++id) {
      int32_t& death = deaths_[concrete_.BaseOf(id)];
      death = std::max(death, deaths[id]);
    }
  }

  Buffers Run() {
    std::vector<Part*> parts(draft_.num_steps());
    for (Part& part : draft_.plan.parts) parts[part.nodes.back()] = &part;
    for (time_ = 0; time_ < draft_.num_steps(); ++time_) {
      Step& step = draft_.StepAt(time_);
      if (parts[time_] != nullptr) {
        VisitPart(*parts[time_]);
      } else if (step.kind == Step::Kind::kCopy || step.kind == Step::Kind::kWriteBack) {
        if (IsIdle(step)) draft_.plan.idle_copies.push_back(time_);
      } else if (step.kind != Step::Kind::kSkip) {
        VisitCall(step);
      }
    }
    return std::move(found_);
  }

 private:
  int32_t IndexOf(ValueId id) const { return found_.of_base[concrete_.BaseOf(id)]; }

  void Add(ValueId id, double bytes) {
    if (const ValueId lender = draft_.LenderOf(id); lender != kNobody) {
      owners_[id] = lender;
      return;
    }
    found_.of_base[id] = static_cast<int32_t>(found_.all.size());
    found_.all.push_back(
        {draft_.graph().values[id].device, bytes, time_, deaths_[id], {{id, time_}}});
  }

  void Inherit(ValueId heir, ValueId from) {
    owners_[heir] = owners_[concrete_.BaseOf(from)];
    const int32_t index = found_.of_base[heir] = IndexOf(from);
    if (index != kNobody)
      found_.all[index].death = std::max(found_.all[index].death, deaths_[heir]);
  }

  void VisitPart(Part& part) {
    for (Part::Port& result : part.results) {
      const bool may_inherit =
          part.in_place && !result.is_kept() && draft_.LenderOf(result.id) == kNobody;
      if (may_inherit) result.donor = FindDonor(part, result);
      if (result.donor == kNobody) {
        Add(result.id, result.is_kept() ? static_cast<double>(result.kept_bytes)
                                        : StorageBytes(result.layout));
        continue;
      }
      Inherit(result.id, result.donor);
      found_.all[IndexOf(result.id)].holders.emplace_back(result.id, time_);
    }
  }

  // An input that is all of a buffer which ends here, and that the part reads in no other way.
  ValueId FindDonor(const Part& part, const Part::Port& result) const {
    for (const Part::Port& input : part.inputs) {
      const int32_t index = IndexOf(input.id);
      if (index == kNobody || found_.all[index].death != time_ || input.is_kept() ||
          input.device != part.device || input.layout.ndim != result.layout.ndim ||
          !SameLayout(input.layout, result.layout) ||
          found_.all[index].bytes != StorageBytes(result.layout)) {
        continue;
      }
      const auto shares = [&](const Part::Port& other) { return IndexOf(other.id) == index; };
      if (std::ranges::count_if(part.inputs, shares) == 1) return input.id;
    }
    return kNobody;
  }

  void VisitCall(Step& step) {
    if (step.kind == Step::Kind::kInPlace && !CanWriteInPlace(step))
      step.kind = Step::Kind::kGeneral;
    const Node& node = draft_.graph().nodes[time_];
    const bool is_sized = concrete_.HasSizedResults(node);
    ForEachReference(node.results, [&](ValueId id) {
      if (step.kind == Step::Kind::kInPlace && id == step.result) {
        Inherit(id, static_cast<ValueId>(step.args[step.base].as.i));
      } else if (concrete_.BaseOf(id) == id) {
        Add(id, is_sized ? StorageBytes(concrete_.LayoutOf(id)) : 0);
      }
    });
  }

  // What the executor will find, if that can be told now.
  bool CanWriteInPlace(const Step& step) {
    const auto base = static_cast<ValueId>(step.args[step.base].as.i);
    if (!concrete_.IsSized(base)) return true;
    const KrLayout layout = concrete_.LayoutOf(base);
    const int32_t index = IndexOf(base);
    // A buffer of no bytes has a size that data decides.
    return IsRowMajorAndFilled(layout) && (!step.needs_storage || index == kNobody ||
                                           found_.all[index].bytes <= StorageBytes(layout));
  }

  bool IsIdle(const Step& copy) {
    const auto to = static_cast<ValueId>(copy.args[0].as.i);
    const auto from = static_cast<ValueId>(copy.args[1].as.i);
    if (owners_[concrete_.BaseOf(to)] != owners_[concrete_.BaseOf(from)] ||
        !concrete_.IsSized(to) || !concrete_.IsSized(from)) {
      return false;
    }
    const KrLayout target = concrete_.LayoutOf(to);
    KrLayout source = concrete_.LayoutOf(from);
    if (copy.kind == Step::Kind::kWriteBack) source.offset = target.offset;
    return source.ndim == target.ndim && SameLayout(source, target);
  }

  Draft& draft_;
  ConcreteGraph& concrete_;
  std::vector<int32_t> deaths_;  // By base: of the last value on it.
  std::vector<ValueId> owners_;  // By base: the first value that had its memory.
  Buffers found_;
  int32_t time_ = 0;
};

}  // namespace

Buffers FindBuffers(Draft& draft, const std::vector<int32_t>& deaths) {
  return BufferFinder(draft, deaths).Run();
}

}  // namespace keyrail::graph
