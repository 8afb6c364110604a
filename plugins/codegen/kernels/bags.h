// Folds *bags*: runs of a vector of picks, each of which names a row of a table.
//
// So that a long bag is neither slow nor inexact, the picks are also cut into aligned *blocks* of
// several levels. Earlier launches fold each block that lies within one bag, and the bag then takes
// the largest blocks that fit.

// Reports an offset that is not 0 at first, or that falls, as `position * limit + offset`.
void CheckBagOffsets(int64_t group, int64_t count, int64_t share, global const uint64_t* offsets,
                     uint64_t limit, Fault fault) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    if (i == 0 ? offsets[0] != 0 : offsets[i] < offsets[i - 1]) {
      Report(fault, i * limit + offsets[i]);
    }
  }
}

// With no `starts`, every bag has `length` picks.
struct BagBounds {
  global const int64_t* starts;
  int64_t start_count;
  int64_t length;
  int64_t pick_count;
};

int64_t StartOfBag(BagBounds bounds, int64_t bag) {
  if (bounds.start_count == 0) return bag * bounds.length;
  return bag < bounds.start_count ? bounds.starts[bag] : bounds.pick_count;
}

bool IsWithinOneBag(BagBounds bounds, int64_t bags, int64_t begin, int64_t end) {
  int64_t started = 0;
  for (int64_t rest = bags; rest > 0; rest >>= 1) {
    const int64_t leap = (rest + 1) >> 1;
    if (StartOfBag(bounds, started + leap - 1) <= begin) started += leap;
  }
  return StartOfBag(bounds, started) >= end;
}

int64_t BagBlockLength(int level) { return int64_t(1) << (kBagLevelBits * level); }

// The blocks of all levels from 1 up are numbered together.
int64_t BagBlockAt(int64_t position, int level, int64_t pick_count) {
  int64_t block = position >> (kBagLevelBits * level);
  for (int below = 1; below < level; ++below) block += pick_count >> (kBagLevelBits * below);
  return block;
}

// The level of the largest block that starts at `position` and ends by `end`. A pick has level 0.
int LargestBagLevel(int64_t position, int64_t end, int levels) {
  int level = 0;
  for (; level < levels; ++level) {
    const int64_t length = BagBlockLength(level + 1);
    if ((position & (length - 1)) != 0 || position + length > end) break;
  }
  return level;
}

template <typename T>
T FoldIntoBag(T total, T value, int mode) {
  return mode == kMaxOfBag ? Maximum::Of(total, value) : total + value;
}

// An item is some columns of one of `targets`, for one table. The targets are the bags if
// `is_final`, and otherwise the blocks of the level above the `levels` that are done. Each table
// has `blocks` rows in `block_totals`. `block_counts` says how many picks were not `padding`.
template <typename T>
void FoldBags(int64_t group, int64_t count, int64_t share, global const char* tables, int dtype,
              int64_t table_step, int64_t rows, int64_t row_step, int64_t columns,
              int64_t column_step, bool is_dense, global const char* picks, int pick_dtype,
              int64_t pick_count, global const char* factors, bool has_factors, int64_t padding,
              global const int64_t* starts, int64_t start_count, int64_t bags, int64_t bag_length,
              int mode, int levels, bool is_final, int64_t targets, int64_t blocks,
              global T* block_totals, global int64_t* block_counts, global char* out, Fault fault) {
  constexpr int kColumns = kThreads == 1 ? kSerialBagColumns : kParallelBagColumns;
  const BagBounds bounds = {starts, start_count, bag_length, pick_count};
  const int64_t pieces = (columns + kColumns - 1) / kColumns;
  const int64_t step = is_dense ? SizeOf(dtype) : column_step;
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t item = own.first; item < own.end; ++item) {
    const int64_t line = item / pieces;
    const int64_t table = line / targets;
    const int64_t target = line - table * targets;
    const int64_t column = (item - line * pieces) * kColumns;
    const int width = Lesser(columns - column, kColumns);
    const int64_t block_length = BagBlockLength(levels + 1);
    const int64_t begin = is_final ? StartOfBag(bounds, target) : target * block_length;
    const int64_t end = is_final ? StartOfBag(bounds, target + 1) : begin + block_length;
    if (!is_final && !IsWithinOneBag(bounds, bags, begin, end)) continue;

    T totals[kColumns];
    for (int i = 0; i < width; ++i) totals[i] = mode == kMaxOfBag ? T(-INFINITY) : T(0);
    int64_t taken = 0;
    for (int64_t position = begin; position < end;) {
      const int level = LargestBagLevel(position, end, levels);
      if (level > 0) {
        const int64_t block = BagBlockAt(position, level, pick_count);
        global const T* from = block_totals + ((table * blocks + block) * columns + column);
        for (int i = 0; i < width; ++i) totals[i] = FoldIntoBag(totals[i], from[i], mode);
        taken += block_counts[block];
      } else {
        const int64_t row =
            CheckedIndex(picks + position * SizeOf(pick_dtype), pick_dtype, rows, false, fault);
        if (row >= 0 && row != padding) {
          global const char* from = tables + (table * table_step + row * row_step + column * step);
          const T factor = has_factors ? LoadAt(factors, position, dtype) : T(1);
          for (int i = 0; i < width; ++i) {
            totals[i] = FoldIntoBag(totals[i], factor * Load(from + i * step, dtype), mode);
          }
          ++taken;
        }
      }
      position += BagBlockLength(level);
    }

    if (is_final) {
      for (int i = 0; i < width; ++i) {
        const T total = mode == kMeanOfBag ? totals[i] / T(taken) : totals[i];
        StoreAt(out, line * columns + column + i, dtype, taken > 0 ? total : T(0));
      }
    } else {
      const int64_t block = BagBlockAt(begin, levels + 1, pick_count);
      global T* to = block_totals + ((table * blocks + block) * columns + column);
      for (int i = 0; i < width; ++i) to[i] = totals[i];
      if (table == 0 && column == 0) block_counts[block] = taken;
    }
  }
}
