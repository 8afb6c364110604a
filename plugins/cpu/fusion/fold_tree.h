// Joins the leaves of a reduction as they come, in the tree that FoldOrder describes. A thread may
// start at any leaf, and the result is the same wherever the threads' shares begin and end.
#pragma once

#include <memory>
#include <vector>

#include "plugins/cpu/fusion/program.h"

namespace keyrail::cpu {

class FoldTree {
 public:
  explicit FoldTree(const Program::Folding& folding) : folding_(&folding) {}

  // Room for a leaf's results. Follow it with Add.
  Partials Next() {
    if (size_ == branches_.size()) {
      const int64_t bytes = CeilDiv(folding_->width, 8) * kCacheLine;
      auto memory = std::make_unique<Scratch>();
      std::byte* start = memory->Get(folding_->locates ? 2 * bytes : bytes);
      // A tile at an edge leaves gaps, which are merged with the rest.
      std::fill_n(start, folding_->locates ? 2 * bytes : bytes, std::byte{0});
      branches_.push_back({std::move(memory), {start, reinterpret_cast<int64_t*>(start + bytes)}});
    }
    return branches_[size_].results;
  }

  void Add(int64_t first, int64_t count = 1) {
    branches_[size_].first = first;
    branches_[size_++].count = count;
    for (; size_ > 1; MergeLast()) {
      const Branch& earlier = branches_[size_ - 2];
      if (earlier.count != branches_[size_ - 1].count || (earlier.first & earlier.count) != 0)
        break;
    }
  }

  // Takes over the leaves that follow its own.
  void Append(FoldTree later) {
    for (Branch& branch : std::span(later.branches_).first(later.size_)) {
      branches_.resize(size_);
      const Branch& moved = branches_.emplace_back(std::move(branch));
      Add(moved.first, moved.count);
    }
  }

  // Needs all the leaves, and leaves the tree empty. The results last until the next call.
  Partials Collapse() {
    while (size_ > 1) MergeLast();
    size_ = 0;
    return branches_[0].results;
  }

 private:
  struct Branch {
    std::unique_ptr<Scratch> memory;
    Partials results;
    int64_t first;  // Of its leaves. It is a multiple of their count, a power of two.
    int64_t count;
  };

  void MergeLast() {
    const Branch& later = branches_[--size_];
    Branch& earlier = branches_[size_ - 1];
    folding_->loops->merge(earlier.results, later.results, folding_->width);
    earlier.count += later.count;
  }

  const Program::Folding* folding_;
  std::vector<Branch> branches_;  // Those from `size_` on are spare.
  size_t size_ = 0;
};

}  // namespace keyrail::cpu
