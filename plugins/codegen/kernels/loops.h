// Finding operands' places in nested loops, as `Launch::Loops` describes them.

// From the innermost out, each axis has its size, a word for dividing by that, and then each
// operand's stride. There is at least one axis.
struct Loops {
  int rank;
  bool is_wide;  // Whether it divides in 64 bits.
  const int64_t* axes;
};

Loops MakeLoops(int rank, bool is_wide, const int64_t* axes) {
  const Loops loops = {rank, is_wide, axes};
  return loops;
}

int64_t InnermostSize(Loops loops) { return loops.axes[0]; }
int64_t InnermostStride(Loops loops, int operand) { return loops.axes[2 + operand]; }

// Sets each operand's offset at a position, and gives the index along the innermost axis.
template <int kOperands>
int64_t Locate(Loops loops, int64_t position, int64_t* offsets) {
  int64_t innermost = 0;
  KR_UNROLL
  for (int k = 0; k < kOperands; ++k) offsets[k] = 0;
  KR_UNROLL
  for (int i = 0; i < kMaxRank; ++i) {
    if (i >= loops.rank) break;
    const int64_t* axis = loops.axes + i * (2 + kOperands);
    int64_t index = position;
    if (i + 1 < loops.rank && loops.is_wide) {
      position = uint64_t(position) / uint64_t(axis[0]);
      index -= position * axis[0];
    } else if (i + 1 < loops.rank) {
      // For n below 2^31, n / size is (n + (n * multiplier >> 32)) >> shift.
      const uint32_t narrow = uint32_t(position);
      const uint32_t high = uint32_t(uint64_t(narrow) * uint32_t(axis[1]) >> 32);
      const uint32_t outer = (narrow + high) >> uint32_t(axis[1] >> 32);
      index = narrow - outer * uint32_t(axis[0]);
      position = outer;
    }
    if (i == 0) innermost = index;
    KR_UNROLL
    for (int k = 0; k < kOperands; ++k) offsets[k] += index * axis[2 + k];
  }
  return innermost;
}

// The same for loops of one operand.
int64_t OffsetAt(Loops loops, int64_t position) {
  int64_t offset;
  Locate<1>(loops, position, &offset);
  return offset;
}
