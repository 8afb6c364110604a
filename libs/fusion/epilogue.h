// Finds what can be applied to the results of a product or a convolution before they are stored:
// a bias, a batch norm, an activation, a residual, and the views between them.
//
// The results of that *head* are seen as a grid, with a row for each pixel of each image and a
// column for each channel. Its *epilogue* is the calls that follow it, element by element.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "libs/fusion/graph_view.h"

namespace keyrail::fusion {

struct Grid {
  int64_t images;
  int64_t rows;  // Of one image.
  int64_t cols;
};

// How a tensor's elements lie against a grid, as a stride for each of its three axes.
struct GridStrides {
  int64_t image;
  int64_t row;
  int64_t col;
};

// How the axes of a value cover a grid. Neither is empty.
struct Arrangement {
  // For a tensor that broadcasts to the value. Nothing if three strides cannot describe it.
  std::optional<GridStrides> StridesOf(const KrLayout& layout) const;
  // Whether that axis is the grid's columns.
  bool HasColsAt(int axis) const { return shape[axis] == grid.cols && places[axis] == 1; }

  Grid grid;
  std::vector<int64_t> shape;
  std::vector<int64_t> places;  // Each axis's stride, were the grid itself row-major.
};

struct Head {
  int32_t node;
  int32_t value;
  Arrangement arrangement;
  // The value was made earlier, and the node is the first call, which reads it.
  bool is_operand = false;
};

struct Epilogue {
  struct Call {
    int32_t node;
    int32_t result;
    Arrangement arrangement;
    // By argument: 0 for the head's value, and i + 1 for the result of call i, or a view of either.
    // The other arguments come from outside.
    std::map<int, int> inner;
  };

  std::vector<int32_t> nodes;  // Those of the calls, and the views.
  std::vector<Call> calls;
  // The one value that is needed afterwards: the last call's, or else the head's.
  int32_t result;
  Arrangement arrangement;
};

// Says whether the device can apply a free node that is no view. It has to work on one element at a
// time, or else be a `batch_norm` or a `layer_norm`, which are offered only along the columns.
using Applies = std::function<bool(int32_t index, const KrGraphNode& node)>;

// The longest one, which may be empty. With the head, its nodes are valid as a part.
Epilogue FindEpilogue(GraphView graph, const Head& head, const Applies& applies);

// Whether one of these terms is that value, or a list that has it.
bool Mentions(std::span<const KrValue> terms, int32_t value);

}  // namespace keyrail::fusion
