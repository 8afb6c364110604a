// What a generator of samples is given: seeded shapes, values and layouts, and a list to add to.
//
// Compilers evaluate a function's arguments in different orders, but braces from left to right. So
// that the samples are the same everywhere, draw in at most one argument of any other call.
#pragma once

#include <initializer_list>
#include <set>

#include "conformance/samples/drawing/random.h"

namespace keyrail::samples {

inline const DTypes kSigned = {kInt8, kInt16, kInt32, kInt64};
inline const DTypes kIntegers = kSigned + DTypes{kUInt8, kUInt16, kUInt32, kUInt64};
inline const DTypes kFloats = {kFloat16, kBFloat16, kFloat32, kFloat64};
inline const DTypes kComplexes = {kComplex64, kComplex128};
inline const DTypes kReals = DTypes{kBool} + kIntegers + kFloats;
inline const DTypes kNumeric = kIntegers + kFloats + kComplexes;
inline const DTypes kAll = kReals + kComplexes;
// Most operators refuse them, so they are in none of the lists above.
inline const DTypes kFloat8s = {kFloat8E4M3FN, kFloat8E5M2};

// 0-d, empty, with axes of one, and around the widths of vectors.
inline const Shapes kMatrices = {{2, 0, 3}, {1, 1}, {4, 16}, {33, 5}, {3, 1, 35}, {2, 3, 4, 5}};
inline const Shapes kWithAxes = Shapes{{0}, {1}, {7}, {67}} + kMatrices;
inline const Shapes kShapes = Shapes(1) + kWithAxes;
inline const Shapes kWithElements = {{1},     {7},     {67},       {1, 1},
                                     {4, 16}, {33, 5}, {3, 1, 35}, {2, 3, 4, 5}};

enum Layout {
  kContiguous,
  kTransposed,
  kStepped,
  kReversed,
  kMixed,
  kBroadcast,
  kWritable,  // Any but kBroadcast.
  kAnyLayout,
};

using Layouts = std::vector<Layout>;
inline const Layouts kWritableLayouts = {kContiguous, kTransposed, kStepped, kReversed, kMixed};
inline const Layouts kLayouts = kWritableLayouts + Layouts{kBroadcast};

class Draw {
 public:
  // `data_seed` changes the elements of arrays, and nothing else.
  Draw(const KrOp* op, int64_t data_seed);

  // ---- Adding samples

  // A call that the CPU, or a test's reference, may yet find invalid.
  void Call(const Args& args);
  void CallEach(const Arrays& arrays);
  // The message has to hold each of `mentions`, in which a list is written as a tuple.
  void Invalid(KrErrorCode error, const Args& args, const Args& mentions = {});
  Value TakeSamples();

  // ---- Choices

  int64_t Int(int64_t low, int64_t high) { return choices_.Int(low, high); }  // Both inclusive.
  double Fraction() { return choices_.Fraction(); }
  bool Flag() { return Int(0, 1) == 1; }
  template <typename T>
  T Pick(const std::vector<T>& options) {
    return options[Int(0, std::ssize(options) - 1)];
  }
  template <typename T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[Int(0, std::ssize(options) - 1)];
  }
  Arg OneOf(const Args& options) { return Pick(options); }
  Arg Maybe(const Arg& arg) { return Flag() ? arg : kNone; }
  template <typename T>
  std::vector<T> Shuffled(const std::vector<T>& items) {
    std::vector<T> shuffled;
    for (const int64_t i : choices_.Permutation(std::ssize(items))) shuffled.push_back(items[i]);
    return shuffled;
  }
  Ints SeveralInts(int64_t count, int64_t low, int64_t high);
  // A shape that broadcasts to this one.
  Shape Broadcastable(const Shape& shape);
  int64_t Axis(int64_t ndim) { return Int(-ndim, ndim - 1); }
  // Distinct axes in any order, some counted from the end.
  Ints Axes(int64_t ndim, int64_t count);
  Ints Axes(int64_t ndim) { return Axes(ndim, Int(0, ndim)); }

  // ---- Row-major values with no margins

  Array Values(const Shape& shape, DType dtype, Spread spread = kUsual);
  Array Integers(const Shape& shape, int64_t low, int64_t high, DType dtype = kInt64);
  Array Fractions(const Shape& shape, DType dtype);
  Array Mask(const Shape& shape, double chance);
  Array Permutation(int64_t count);

  // ---- Views into the middle of a larger storage, where an overrun would show

  Array LayOut(const Array& values, Layout layout = kWritable);
  Array Input(const Shape& shape, DType dtype = kFloat32, Layout layout = kAnyLayout,
              Spread spread = kUsual);
  Array Input(const Shape& shape, DType dtype, Spread spread);
  Array Target(const Shape& shape, DType dtype = kFloat32, Spread spread = kUsual);
  // Each dtype in each shape, and each layout in each shape.
  Arrays Inputs(const DTypes& dtypes = kAll, Spread spread = kUsual);
  Arrays Inputs(const DTypes& dtypes, const Shapes& shapes, Spread spread = kUsual);
  // Enough elements to be shared among threads, in sizes that divide unevenly.
  Arrays Large(const DTypes& dtypes = {kFloat32, kFloat64, kInt64}, Spread spread = kUsual);
  // Inputs of all dtypes and shapes, then large ones.
  Arrays SmallAndLarge(Spread spread = kUsual);
  // Pairs of views of one storage. The second broadcasts to the first.
  std::vector<std::pair<Array, Array>> Overlapping(DType dtype);

 private:
  void Add(const Args& args, const Arg& error, const Args& mentions);
  Args InSchemaOrder(const Args& args) const;
  Value OnUnusedStorages(const Arg& args);

  const KrOp* op_;
  Random choices_;
  Random data_;
  std::vector<Value> samples_;
  std::set<const KrStorage*> used_;
};

Arrays Join(std::initializer_list<Arrays> parts);

}  // namespace keyrail::samples
