// Works out which dimensions of different tensors are one axis of a loop nest. Each starts as a
// root. Unifying joins roots, and splits them where a reshape has cut or merged dimensions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace keyrail::fusion {

class AxisForest {
 public:
  int num_nodes() const { return static_cast<int>(nodes_.size()); }
  int64_t SizeOf(int node) const { return nodes_[node].size; }

  int Add(int64_t size) {
    nodes_.push_back({size});
    return num_nodes() - 1;
  }

  // Calls `visit(leaf)` for the axes that make up a node, from the outermost. One of size 1 has
  // none.
  template <typename Visit>
  void ForEachLeaf(int node, const Visit& visit) const {
    const Node& found = nodes_[node = Follow(node)];
    if (found.outer >= 0) {
      ForEachLeaf(found.outer, visit);
      ForEachLeaf(found.outer + 1, visit);
    } else if (found.size != 1) {
      visit(node);
    }
  }

  // Makes two lists, each from the outermost, count the same elements in the same order. False if
  // no axes can do that, as for (2, 3) and (3, 2).
  bool Unify(std::vector<int> first, std::vector<int> second) {
    while (true) {
      const int a = InnermostLeaf(first);
      const int b = InnermostLeaf(second);
      if (a < 0 || b < 0) return a == b;
      if (SizeOf(a) == SizeOf(b)) {
        if (a != b) nodes_[b].same = a;
        first.pop_back();
        second.pop_back();
      } else if (!(SizeOf(a) > SizeOf(b) ? Split(a, SizeOf(b)) : Split(b, SizeOf(a)))) {
        return false;
      }
    }
  }

 private:
  struct Node {
    int64_t size;
    int same = -1;   // The node that stands for this one.
    int outer = -1;  // The first of the two into which it was split.
  };

  int Follow(int node) const {
    while (nodes_[node].same >= 0) node = nodes_[node].same;
    return node;
  }

  bool Split(int leaf, int64_t inner_size) {
    if (SizeOf(leaf) % inner_size != 0) return false;
    const int outer = Add(SizeOf(leaf) / inner_size);
    Add(inner_size);
    nodes_[leaf].outer = outer;
    return true;
  }

  // Rewrites the end of the list until that is a leaf. Gives -1 if the list has no more.
  int InnermostLeaf(std::vector<int>& list) const {
    while (!list.empty()) {
      const Node& node = nodes_[list.back() = Follow(list.back())];
      if (node.size == 1) {
        list.pop_back();
      } else if (node.outer >= 0) {
        list.back() = node.outer;
        list.push_back(node.outer + 1);
      } else {
        return list.back();
      }
    }
    return -1;
  }

  std::vector<Node> nodes_;
};

}  // namespace keyrail::fusion
