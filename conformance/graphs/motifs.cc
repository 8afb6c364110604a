#include "conformance/graphs/motifs.h"

#include <cmath>

#include "conformance/graphs/author.h"

namespace keyrail::conformance {
namespace {

using samples::Arg;
using samples::Args;
using samples::Array;
using samples::Arrays;
using samples::DType;
using samples::Ints;
using samples::kNone;
using samples::Shape;
using samples::WithExtent;

// A motif that would grow a value of more elements is left out.
constexpr int64_t kMostToGrow = 20'000;

// Each motif takes a floating-point value with at least two axes, and gives another. It keeps the
// numbers near 1 in size, so that no dtype overflows.
class Motifs : public Author {
 public:
  Motifs(uint64_t seed, bool large) : Author(seed), large_(large), mixed_(OneIn(4)) {}

  Array Start() {
    const Shape shape = SomeShape();
    return Input(shape, SomeFloat());
  }

  // A whole program for a first compiler, which may decline any graph that has more.
  Array BareArithmetic() {
    const Shape shape = SomeShape();
    Array x = RowMajorInput(shape, samples::kUsual);
    for (int64_t count = Int(3, 6); count > 0; --count) {
      const char* op = Pick({"subtract", "subtract", "add", "multiply"});
      const Arg other = OneIn(3) ? Arg(1.5) : Arg(RowMajorInput(shape, samples::kUsual));
      x = OneIn(2) ? Call(op, {x, other}) : Call(op, {other, x});
      if (OneIn(3)) x = Call("divide", {x, RowMajorInput(shape, samples::kTame)});
    }
    return x;
  }

  Array Maps(const Array& start) {
    Array x = start;
    for (int64_t count = Int(1, 4); count > 0; --count) x = OneMap(x);
    return x;
  }

  // Two results of one value, which a part may want to overwrite with the first.
  Array Branches(const Array& start) {
    const Array x = Call("tanh", {start});
    Output(Call("subtract", {Operand(x), x}));
    return Maps(Call("subtract", {x, Operand(x)}));
  }

  Array Views(const Array& start) {
    const Array x = OneIn(2) ? Arithmetic(start) : start;
    return Arithmetic(SomeView(x));
  }

  Array Joins(const Array& x) {
    const int64_t axis = Int(0, x.ndim - 1);
    const int64_t extent = x.shape[axis];
    if (extent > 1 && OneIn(3)) {  // A stencil.
      return Call("subtract", {Cut(x, axis, 1, extent), Cut(x, axis, 0, extent - 1)});
    }
    if (extent > 1 && OneIn(2)) {  // A rotary embedding.
      const Arrays halves = {Call("negative", {Cut(x, axis, extent / 2, extent)}),
                             Cut(x, axis, 0, extent / 2)};
      return Call("subtract", {Call("multiply", {Exact("concat", {halves, axis}), 0.5}), x});
    }
    const Array other = Input(WithExtent(x.shape, axis, Int(1, 3)), FloatLike(x));
    return Arithmetic(Exact("concat", {OneIn(2) ? Arrays{x, other} : Arrays{other, x}, axis}));
  }

  Array Reductions(const Array& x) {
    if (large_ && OneIn(6)) ReduceBroadcast(x.dtype);
    Ints axes = Permutation(x.ndim);
    axes.resize(OneIn(4) ? Int(1, x.ndim) : 1);
    if (axes.size() == 1 && OneIn(2)) axes[0] = -1;
    const bool keep = !OneIn(3);
    Array reduced = Reduce(x, axes, keep);
    if (OneIn(4)) {
      const Array scores = Input(x.shape, x.dtype);
      Output(Exact(Pick({"argmax", "argmin"}), {scores, axes[0]}));
    }
    if (keep) return Call("subtract", {x, reduced});
    if (reduced.ndim >= 2) return reduced;
    Output(Call("subtract", {1.5, reduced}));
    return x;
  }

  Array Norms(const Array& x) {
    const Shape row = {x.Extent(-1)};
    const auto maybe_weight = [&] { return OneIn(4) ? kNone : Arg(Weight(row, x.dtype)); };
    switch (Int(0, 4)) {
      case 0:
        return Call("softmax", {x, OneIn(2) ? int64_t{-1} : Int(0, x.ndim - 1)});
      case 1:
        return Call("log_softmax", {x, Int(0, x.ndim - 1)});
      case 2:
        return Call("layer_norm", {x, maybe_weight(), maybe_weight()});
      case 3:
        return Call("rms_norm", {x, maybe_weight(), 1e-3});
      default:  // As models spell it out.
        const Array squares = Call("mean", {Call("pow", {Clipped(x), 2}), Ints{-1}, kNone, true});
        const Array scaled =
            Call("multiply", {x, Call("pow", {Call("add", {squares, 0.25}), -0.5})});
        return Call("multiply", {Weight(row, x.dtype), scaled});
    }
  }

  Array Products(const Array& x) {
    const int64_t depth = x.Extent(-1);
    const int64_t wide = large_ ? Pick({64, 83}) : Pick({1, 5, 16});
    const bool keeps_shape = depth <= 131 && (OneIn(2) || x.size / depth * wide > kMostToGrow);
    const int64_t width = keeps_shape ? depth : wide;
    Array y = OneIn(2) ? Call("linear", {x, Weight({width, depth}, x.dtype, depth),
                                         OneIn(3) ? kNone : Arg(Weight({width}, x.dtype))})
                       : Call("matmul", {x, Weight({depth, width}, x.dtype, depth)});
    if (OneIn(3)) y = Call(Pick({"add", "subtract"}), {y, Weight({width}, x.dtype)});
    return Epilogue(y, x);
  }

  Array Convolutions() {
    const Shape shape = large_ ? Pick<Shape>({{1, 16, 16, 16}, {2, 16, 14, 15}, {1, 32, 15, 13}})
                               : Pick<Shape>({{1, 3, 9, 8}, {2, 4, 5, 7}});
    Array x = Input(shape, SomeFloat());
    for (int64_t count = Int(1, 3); count > 0; --count) x = Convolve(x);
    if (OneIn(2)) return x;
    return Call(Pick({"max_pool2d", "avg_pool2d"}), {x, Ints{3}, Ints{2}, Ints{1}});
  }

  Array Attention() {
    const DType dtype = SomeFloat();
    const int64_t heads = 4, size = large_ ? 32 : 8, keys = large_ ? 37 : 5;
    const int64_t queries = OneIn(3) ? 1 : keys;
    const int64_t key_heads = Pick<int64_t>({heads, 2});
    const Array rows = Input({1, queries, heads, size}, dtype);
    const Array query = Exact("transpose", {Call("multiply", {rows, 0.5}), Ints{0, 2, 1, 3}});
    const Array key = Input({1, key_heads, keys, size}, dtype);
    const Array value = Input(key.shape, dtype);
    const bool causal = queries > 1 && OneIn(2);
    const Arg mask = causal || OneIn(2) ? kNone : Arg(Input({queries, keys}, dtype));
    const auto spelled_out = [&] {
      Array scores = Call("matmul", {query, Exact("transpose", {key, Ints{0, 1, 3, 2}})});
      scores = Call("divide", {scores, 4.0});
      if (mask.value->tag != KR_NONE) scores = Call("add", {scores, mask});
      return Call("matmul", {Call("softmax", {scores, -1}), value});
    };
    const Array mixed =
        key_heads == heads && !causal && OneIn(2)
            ? spelled_out()
            : Call("scaled_dot_product_attention", {query, key, value, mask, causal, kNone, kNone,
                                                    false, kNone, true, key_heads != heads});
    return Call("subtract", {Exact("transpose", {mixed, Ints{0, 2, 1, 3}}), rows});
  }

  // What was read before a write has to keep the old elements.
  Array Writes(const Array& x) {
    const Array target = OneIn(2) ? Input(x.shape, x.dtype) : Call("multiply", {x, 0.5});
    const Array before = Call("subtract", {target, x});
    const int64_t axis = Int(0, x.ndim - 1);
    const int64_t extent = x.shape[axis];
    const Array part = Cut(target, axis, extent > 1 ? 1 : 0, extent);
    const Array overlapping = Cut(target, axis, 0, part.shape[axis]);
    Call(OneIn(5) ? "copy_" : "subtract_", {part, overlapping});
    if (OneIn(3)) {
      Call("copy_", {target, Call("subtract", {Call("multiply", {before, 0.25}), target})});
    } else if (OneIn(2)) {
      Call(Pick({"subtract_", "add_"}), {target, Operand(target)});
    }
    return Call("divide", {Call("subtract", {before, target}), 3.0});
  }

 private:
  Shape SomeShape() {
    // Fusers may leave small values alone: the CPU's starts at 4,096 elements.
    return large_ ? Pick<Shape>(
                        {{64, 80}, {67, 131}, {3, 37, 64}, {2, 4, 17, 48}, {1500, 3}, {5, 1024}})
                  : Pick<Shape>({{2, 3}, {7, 7}, {5, 33}, {3, 1, 16}, {2, 3, 4, 5}});
  }

  DType SomeFloat() {
    using namespace samples;
    return mixed_ ? Pick({kFloat16, kBFloat16, kFloat32, kFloat64}) : kFloat32;
  }
  DType FloatLike(const Array& x) { return mixed_ && OneIn(2) ? SomeFloat() : x.dtype; }

  Shape BroadcastingTo(const Array& x) {
    if (OneIn(2)) return x.shape;
    Shape shape(x.shape.begin() + Int(0, x.ndim), x.shape.end());
    for (int64_t& extent : shape) extent = OneIn(3) ? 1 : extent;
    return shape;
  }

  // A number, an earlier result, a weight or an input, which broadcasts to `x`.
  Arg Operand(const Array& x) {
    if (OneIn(4)) return Pick<Arg>({2, -3, 0.5, -1.25, 0.1});
    if (!results().empty()) {
      const Array earlier = results()[Int(0, std::ssize(results()) - 1)];
      const bool fits = BroadcastsTo(ShapeOf(earlier.tensor.get()), ShapeOf(x.tensor.get()));
      if (fits && earlier.tensor.get() != x.tensor.get() && OneIn(2)) return earlier;
    }
    const Shape shape = BroadcastingTo(x);
    const DType dtype = FloatLike(x);
    return OneIn(3) ? Weight(shape, dtype) : Input(shape, dtype);
  }

  Array Clipped(const Array& x) { return Call("clip", {x, -4.0, 3.0}); }
  Array AtLeastOne(const Array& x) { return Call("add", {Call("abs", {x}), 1}); }
  Array Activate(const Array& x) {
    return Call(Pick({"relu", "relu", "gelu", "silu", "tanh", "sigmoid"}), {x});
  }

  Array Arithmetic(const Array& x) {
    const std::string op = Pick({"subtract", "subtract", "add", "multiply", "maximum"});
    const Array own = op == "multiply" && IsHalf(x.dtype) ? Clipped(x) : x;
    const Arg other = Operand(x);
    return OneIn(2) ? Call(op.c_str(), {own, other}) : Call(op.c_str(), {other, own});
  }

  Array OneMap(const Array& x) {
    switch (Int(0, 11)) {
      case 0:
        return Call("divide", {x, Input(BroadcastingTo(x), x.dtype, samples::kTame)});
      case 1:
        return Call("divide", {Operand(x), AtLeastOne(x)});
      case 2:
        return Activate(x);
      case 3:
        return Call(Pick({"sqrt", "log", "reciprocal"}), {AtLeastOne(x)});
      case 4:
        return Call(Pick({"exp", "sin", "square", "negative"}), {Clipped(x)});
      case 5: {
        const Array chosen = Exact(Pick({"less", "greater_equal"}),
                                   {Input(x.shape, x.dtype), Input(BroadcastingTo(x), x.dtype)});
        if (OneIn(4)) Output(chosen);
        return OneIn(2) ? Call("where", {chosen, x, Operand(x)})
                        : Call("where", {chosen, Operand(x), x});
      }
      case 6:
        if (!mixed_) return Arithmetic(x);
        return Call("astype", {x, SomeFloat()});
      case 7: {
        if (!mixed_) return Arithmetic(x);
        const DType dtype = Pick({samples::kInt8, samples::kInt32, samples::kInt64});
        const char* op = Pick({"subtract", "floor_divide", "remainder"});
        const Array whole =
            Exact(op, {Input(x.shape, dtype), Input(BroadcastingTo(x), dtype, samples::kOdd)});
        return Call("subtract", {whole, x});
      }
      default:
        return Arithmetic(x);
    }
  }

  Array Cut(const Array& x, int64_t axis, int64_t start, int64_t stop, int64_t step = 1) {
    Args index(axis, samples::Slice(kNone, kNone));
    index.push_back(samples::Slice(start, stop, step));
    return Exact("slice", {x, samples::List(index)});
  }

  Array SomeView(const Array& x) {
    const int64_t axis = Int(0, x.ndim - 1);
    const int64_t extent = x.shape[axis];
    switch (Int(0, 4)) {
      case 0:
        return Exact("flip", {x, Ints{axis}});
      case 1:
        return Cut(x, axis, extent / 3, extent, Int(1, 2));
      case 2:
        return Exact("reshape", {x, OneIn(2) ? Ints{-1, extent} : Ints{extent, 1, -1}});
      case 3:
        if (x.size <= kMostToGrow / 2) {
          Shape doubled = x.shape;
          doubled.insert(doubled.begin(), 2);
          return Exact("broadcast_to", {x, doubled});
        }
        [[fallthrough]];
      default:
        return Exact("transpose", {x, Permutation(x.ndim)});
    }
  }

  Array Reduce(const Array& x, const Ints& axes, bool keep) {
    switch (Int(0, 4)) {
      case 0:
        return Call(Pick({"max", "min"}), {x, axes, keep});
      case 1:
        return Call("mean", {x, axes, kNone, keep});
      case 2:
        return Call("var", {Clipped(x), axes, 0.0, keep});
      default:
        const Array terms = Call("multiply", {Call("tanh", {x}), Operand(x)});
        const Array sum = Call("sum", {terms, axes, kNone, keep});
        const int64_t count = x.size / sum.size;
        return Call("divide", {sum, std::sqrt(static_cast<double>(count))});
    }
  }

  // A large broadcast that is only reduced, which a compiler need not store.
  void ReduceBroadcast(DType dtype) {
    const Array gaps = Call("subtract", {Input({260, 1}, dtype), Input({257}, dtype)});
    for (const int64_t axis : {0, 1}) Output(Call(Pick({"min", "var"}), {gaps, Ints{axis}}));
  }

  // What follows a layer that has made `y` from `x`.
  Array Epilogue(const Array& result, const Array& x) {
    Array y = OneIn(4) ? result : Activate(result);
    if (y.shape == x.shape && !OneIn(3)) y = Call(Pick({"add", "add", "subtract"}), {x, y});
    return OneIn(4) ? Activate(y) : y;
  }

  Array Convolve(const Array& x) {
    const int64_t channels = x.shape[1];
    const int64_t groups = OneIn(5) ? channels : 1;
    const int64_t outputs = groups == 1 && OneIn(3) ? channels + 3 : channels;
    const int64_t side = Pick({1, 3, 3, 3, 5});
    const int64_t stride = OneIn(4) ? 2 : 1;
    const Shape filter = {outputs, channels / groups, side, side};
    const auto per_channel = [&](samples::Spread spread = samples::kUsual) {
      return Weight({outputs}, x.dtype, 1, spread);
    };
    Array y = Call("conv2d", {x, Weight(filter, x.dtype, samples::Count(filter) / outputs),
                              OneIn(2) ? kNone : Arg(per_channel()), Ints{stride}, Ints{side / 2},
                              Ints{1}, groups});
    if (OneIn(2)) {
      y = Call("batch_norm",
               {y, per_channel(), per_channel(samples::kTame), per_channel(), per_channel()});
    }
    return Epilogue(y, x);
  }

  const bool large_;
  const bool mixed_;  // Otherwise all is float32, which is all that many compilers take.
};

// Maps come twice as often as the others.
constexpr Array (Motifs::* kMotifs[])(const Array&) = {
    &Motifs::Maps,  &Motifs::Branches, &Motifs::Views,  &Motifs::Joins, &Motifs::Reductions,
    &Motifs::Norms, &Motifs::Products, &Motifs::Writes, &Motifs::Maps};

}  // namespace

Program RandomProgram(uint64_t seed, int number) {
  constexpr int kOpenings = 10;
  const int opening = number % kOpenings;
  // The first lap is large, the second small, and then one in four is small.
  Motifs motifs(samples::Random(samples::Random(seed).Bits() + number).Bits(),
                number / kOpenings % 4 != 1);
  Array x = opening == 0   ? motifs.BareArithmetic()
            : opening == 8 ? motifs.Convolutions()
            : opening == 9 ? motifs.Attention()
                           : (motifs.*kMotifs[opening])(motifs.Start());
  for (int64_t count = opening == 0 ? 0 : motifs.Int(1, 2); count > 0; --count) {
    x = (motifs.*kMotifs[motifs.Int(0, std::ssize(kMotifs) - 1)])(x);
  }
  motifs.Output(x);
  for (int64_t count = motifs.Int(0, 2); count > 0; --count) {
    motifs.Output(motifs.results()[motifs.Int(0, std::ssize(motifs.results()) - 1)]);
  }
  return motifs.Finish();
}

}  // namespace keyrail::conformance
