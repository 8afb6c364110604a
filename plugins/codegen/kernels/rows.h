// Walking the rows of a reduction or a layer, whose operands may have any layout.
//
// A team makes passes over the columns of a row. In each, a lane takes one *batch* after another:
// `kRowSteps` *runs* of `kRowRun` neighbouring elements. If `kRowsAcross`, a run is one column of
// neighbouring rows instead, and the team has all of those. A long row may be *split* between
// teams, and each pass is then a launch.
//
// The host prints `RowProgram` and those constants (reduce/row_program.h).

// How many rows a team has, and how many columns a run has.
constexpr int kRowWidth = kRowsAcross != 0 ? kRowRun : 1;
constexpr int kRunColumns = kRowRun / kRowWidth;
constexpr int kRowBatch = kRowRun * kRowSteps;
// Then loops over a batch have constant lengths. What they make of missing elements is ignored.
constexpr bool kBatchIsInRegisters = kThreads > 1 && kIsSpecialized != 0;

struct RowWalk {
  Team team;
  Loops rows;
  Loops columns;
  const int64_t* dtypes;
  const int64_t* accesses;
  // Where the team's first row is in each operand. With the array itself in this struct, NVRTC
  // would find out too late that the dtypes and accesses are constants.
  global char** starts;
  int width;      // How many rows it has. A spare team has none.
  int64_t begin;  // Its share of the columns.
  int64_t end;

  int phase;  // The pass that this launch makes, or kEveryPass.
  int64_t task;
  int64_t tasks;
  int64_t split;
  int64_t splits;
  global char* partials;
};

struct RowBatch {
  int64_t first;  // Its first column, and that of the lane's next batch.
  int64_t next;
  int count;  // Of its columns.
};

int ClampCount(int count, int most) { return count < 0 ? 0 : (count < most ? count : most); }

// An operand that is absent has elements of no size.
int RowItemSize(RowWalk walk, int k) {
  return walk.dtypes[k] != kNoDType ? SizeOf(walk.dtypes[k]) : 0;
}

RowBatch BatchAt(RowWalk walk, int64_t first) {
  const int gap = walk.team.lanes * kRunColumns;
  const int left = Lesser(walk.end - first, gap * kRowSteps);
  RowBatch batch = {first, first + gap * kRowSteps, 0};
  KR_UNROLL
  for (int step = 0; step < kRowSteps; ++step) {
    batch.count += ClampCount(left - step * gap, kRunColumns);
  }
  return batch;
}

// It has no columns unless this launch makes that pass.
RowBatch FirstBatch(RowWalk walk, int pass) {
  const bool is_due = walk.phase == kEveryPass || walk.phase == pass;
  return BatchAt(walk, is_due ? walk.begin + walk.team.lane * kRunColumns : walk.end);
}

// For a pass that folds nothing, and so may share out its columns in any way. If operand `k` is
// ragged, one lane takes the few that come before its first aligned pack.
RowBatch FirstAlignedBatch(RowWalk walk, int pass, int k) {
  if constexpr (kBatchIsInRegisters && kRowsAcross == 0) {
    const bool is_due = walk.phase == kEveryPass || walk.phase == pass;
    if (is_due && walk.accesses[k] == kRaggedRun && walk.columns.rank == 1) {
      const int size = RowItemSize(walk, k);
      const uint64_t address = uint64_t(walk.starts[k] + walk.begin * size);
      const int head = Lesser((0 - address) % kPackBytes / size, walk.end - walk.begin);
      const RowBatch of_head = {walk.begin, walk.begin + head, head};
      if (head > 0 && walk.team.lane == 0) return of_head;
      walk.begin += head;
    }
  }
  return FirstBatch(walk, pass);
}

int64_t ColumnOfRun(RowWalk walk, RowBatch batch, int step) {
  return batch.first + step * walk.team.lanes * kRunColumns;
}

int RunLength(RowWalk walk, RowBatch batch, int step) {
  if (kRowsAcross != 0) return step < batch.count ? walk.width : 0;
  return ClampCount(batch.count - step * kRowRun, kRowRun);
}

// The bounds of loops over a team's rows, over a batch's runs, and over a run.
int RowsToVisit(RowWalk walk) { return kThreads == 1 && kRowsAcross != 0 ? walk.width : kRowWidth; }

int RunsToVisit(RowBatch batch) {
  if (kBatchIsInRegisters != 0 || kRowSteps == 1) return kRowSteps;
  return (batch.count + kRunColumns - 1) / kRunColumns;
}

int ElementsToVisit(RowWalk walk, RowBatch batch, int step) {
  return kBatchIsInRegisters != 0 ? kRowRun : RunLength(walk, batch, step);
}

// Elements of one operand that are evenly spaced.
struct RowStretch {
  global char* address;
  int64_t stride;
  int length;
};

// As many as it can of `wanted`, which start `done` elements into a run.
RowStretch StretchAt(RowWalk walk, int k, int64_t column, int done, int wanted) {
  int64_t offsets[kRowOperands];
  const int64_t index = Locate<kRowOperands>(walk.columns, column + done, offsets);
  RowStretch stretch = {walk.starts[k] + offsets[k], InnermostStride(walk.columns, k), wanted};
  if (kRowsAcross != 0) {
    stretch.stride = InnermostStride(walk.rows, k);
  } else {
    stretch.length = Lesser(wanted, InnermostSize(walk.columns) - index);
  }
  if constexpr (kIsSpecialized) {
    const int access = walk.accesses[k];
    if (access == kDenseRun || access == kRaggedRun) stretch.stride = RowItemSize(walk, k);
    if (access == kFixedRun) stretch.stride = 0;
  }
  return stretch;
}

// A pack that may start anywhere, out of the aligned ones that hold its first `nbytes`.
Bits ReadRaggedPack(global const char* address, int nbytes) {
  const int shift = uint64_t(address) % kPackBytes;
  Bits lower = MakeBits(0, 0);
  Bits upper = lower;
  if (nbytes > 0) lower = Read(address - shift, kPackBytes);
  if (shift != 0 && shift + nbytes > kPackBytes)
    upper = Read(address - shift + kPackBytes, kPackBytes);
  const uint64_t first = shift < 8 ? lower.low : lower.high;
  const uint64_t second = shift < 8 ? lower.high : upper.low;
  const uint64_t third = shift < 8 ? upper.low : upper.high;
  const int bits = shift % 8 * 8;
  return MakeBits(first >> bits | second << 1 << (63 - bits),
                  second >> bits | third << 1 << (63 - bits));
}

int PackLengthOfRun(int size) { return size * kRowRun <= kPackBytes ? kRowRun : kPackBytes / size; }

global char* PlaceInRun(RowWalk walk, int k, int64_t column, int j) {
  if (walk.accesses[k] == kScatteredRun) return StretchAt(walk, k, column, j, 1).address;
  const RowStretch run = StretchAt(walk, k, column, 0, 1);
  return run.address + j * run.stride;
}

// Each read stands alone under its condition, so that a batch's can all be under way at once.
void ReadRun(Bits* run, RowWalk walk, int k, int64_t column, int length) {
  const int access = walk.accesses[k];
  const int size = RowItemSize(walk, k);
  int per_read = access == kFixedRun ? kRowRun : 1;
  if (access == kDenseRun || access == kRaggedRun) per_read = PackLengthOfRun(size);
  Bits pack = MakeBits(0, 0);
  KR_UNROLL
  for (int j = 0; j < kRowRun; ++j) {
    if (j % per_read == 0) {
      global const char* address = PlaceInRun(walk, k, column, j);
      pack = MakeBits(0, 0);
      if (access == kRaggedRun) {
        pack = ReadRaggedPack(address, (length - j) * size);
      } else if (j < length) {
        pack = Read(address, access == kDenseRun ? size * per_read : size);
      }
    }
    run[j] = access == kFixedRun ? pack : Extract(pack, j % per_read, size);
  }
}

void WriteRun(const Bits* run, RowWalk walk, int k, int64_t column, int length) {
  const int size = RowItemSize(walk, k);
  global char* first = PlaceInRun(walk, k, column, 0);
  const bool is_whole = length == kRowRun && uint64_t(first) % kPackBytes == 0;
  const bool is_packed =
      walk.accesses[k] == kDenseRun || (walk.accesses[k] == kRaggedRun && is_whole);
  if (is_packed && length > 0) {
    const int per_write = PackLengthOfRun(size);
    Bits pack = MakeBits(0, 0);
    KR_UNROLL
    for (int j = 0; j < kRowRun; ++j) {
      const int index = j % per_write;
      pack = Insert(index == 0 ? MakeBits(0, 0) : pack, index, size, run[j]);
      if (index == per_write - 1) Write(first + (j - index) * size, size * per_write, pack);
    }
  } else if (!is_packed) {
    KR_UNROLL
    for (int j = 0; j < kRowRun; ++j) {
      if (j < length) Write(PlaceInRun(walk, k, column, j), size, run[j]);
    }
  }
}

// A processor's general kernel has loops of their own for these, and so is as fast as any other.
template <typename T>
bool HasOwnLoops(int dtype) {
  constexpr bool kIsWanted = is_same_v<T, float> && kThreads == 1 && kIsSpecialized == 0;
  return kIsWanted != 0 && dtype == kFloat32;
}

template <typename T>
void LoadBatch(T* to, RowWalk walk, RowBatch batch, int k) {
  const int dtype = walk.dtypes[k];
  KR_UNROLL_IN_GROUPS
  for (int step = 0; step < RunsToVisit(batch); ++step) {
    const int64_t column = ColumnOfRun(walk, batch, step);
    const int length = RunLength(walk, batch, step);
    if constexpr (kBatchIsInRegisters) {
      Bits run[kRowRun];
      ReadRun(run, walk, k, column, length);
      KR_UNROLL
      for (int j = 0; j < kRowRun; ++j) to[step * kRowRun + j] = Decode(run[j], dtype);
    } else {
      for (int done = 0; done < length;) {
        const RowStretch from = StretchAt(walk, k, column, done, length - done);
        T* next = to + step * kRowRun + done;
        done += from.length;
        if (HasOwnLoops(dtype) && from.stride == 4) {
          for (int64_t i = 0; i < from.length; ++i) next[i] = Load(from.address + i * 4, kFloat32);
        } else if (HasOwnLoops(dtype)) {
          for (int64_t i = 0; i < from.length; ++i) {
            next[i] = Load(from.address + i * from.stride, kFloat32);
          }
        } else if (dtype == kNoDType) {
          for (int64_t i = 0; i < from.length; ++i) next[i] = T(0);
        } else {
          for (int64_t i = 0; i < from.length; ++i) {
            next[i] = Load(from.address + i * from.stride, dtype);
          }
        }
      }
    }
  }
}

template <typename T>
void StoreBatch(const T* from, RowWalk walk, RowBatch batch, int k) {
  const int dtype = walk.dtypes[k];
  KR_UNROLL_IN_GROUPS
  for (int step = 0; step < RunsToVisit(batch); ++step) {
    const int64_t column = ColumnOfRun(walk, batch, step);
    const int length = RunLength(walk, batch, step);
    if constexpr (kBatchIsInRegisters) {
      Bits run[kRowRun];
      KR_UNROLL
      for (int j = 0; j < kRowRun; ++j) run[j] = Encode(from[step * kRowRun + j], dtype);
      WriteRun(run, walk, k, column, length);
    } else {
      for (int done = 0; done < length;) {
        const RowStretch to = StretchAt(walk, k, column, done, length - done);
        const T* next = from + step * kRowRun + done;
        done += to.length;
        if (HasOwnLoops(dtype) && to.stride == 4) {
          for (int64_t i = 0; i < to.length; ++i) Store(to.address + i * 4, kFloat32, next[i]);
        } else if (HasOwnLoops(dtype)) {
          for (int64_t i = 0; i < to.length; ++i)
            Store(to.address + i * to.stride, kFloat32, next[i]);
        } else {
          for (int64_t i = 0; i < to.length; ++i) Store(to.address + i * to.stride, dtype, next[i]);
        }
      }
    }
  }
}

// These two are for an operand with one element for each row.
template <typename T>
void LoadForRows(T* to, RowWalk walk, int k) {
  KR_UNROLL_IN_GROUPS
  for (int j = 0; j < RowsToVisit(walk); ++j) {
    global const char* address = walk.starts[k] + j * InnermostStride(walk.rows, k);
    to[j] = j < walk.width ? Load(address, walk.dtypes[k]) : T(0);
  }
}

template <typename T>
void StoreForRows(const T* from, RowWalk walk, int k, int last_phase) {
  const bool is_due = walk.phase == kEveryPass || (walk.phase == last_phase && walk.split == 0);
  KR_UNROLL_IN_GROUPS
  for (int j = 0; j < RowsToVisit(walk); ++j) {
    if (is_due && walk.team.lane == 0 && j < walk.width) {
      Store(walk.starts[k] + j * InnermostStride(walk.rows, k), walk.dtypes[k], from[j]);
    }
  }
}

// Gives the team its rows, and `share` of their `length` columns.
RowWalk StartTask(RowWalk walk, int64_t task, global char* const* operands, int64_t length,
                  int64_t share) {
  walk.task = Lesser(task, walk.tasks - 1);
  walk.width = 1;
  int64_t row = walk.task;
  if constexpr (kRowsAcross) {
    const int64_t size = InnermostSize(walk.rows);
    const int64_t runs = (size + kRowRun - 1) / kRowRun;
    const int64_t line = walk.rows.rank > 1 ? walk.task / runs : 0;
    const int64_t index = (walk.task - line * runs) * kRowRun;
    walk.width = Lesser(size - index, kRowRun);
    row = line * size + index;
  }
  int64_t offsets[kRowOperands];
  Locate<kRowOperands>(walk.rows, row, offsets);
  KR_UNROLL
  for (int k = 0; k < kRowOperands; ++k) walk.starts[k] = operands[k] + offsets[k];
  walk.begin = walk.split * share;
  walk.end = task < walk.tasks ? Lesser(walk.begin + share, length) : walk.begin;
  if (task >= walk.tasks) walk.width = 0;
  return walk;
}

// A task is a row, or a run of rows. A group takes `turns` of them, and this launch has
// `spread` groups for the same ones.
void Rows(int64_t group, int64_t tasks, int64_t length, int lanes, int64_t splits, int64_t share,
          int phase, uint32_t spread, int64_t turns, global char* const* operands, Loops rows,
          Loops columns, const int64_t* dtypes, const int64_t* accesses, const int64_t* settings,
          const int64_t* numbers, global char* partials, local char* shared) {
  if (kRowsAreHeld != 0) spread = 1;
  global char* starts[kRowOperands];
  const Team team = MakeTeam(lanes, kRowsAcross != 0, shared);
  RowWalk walk = {team, rows, columns, dtypes, accesses, starts};
  walk.phase = kRowsAreHeld != 0 ? kEveryPass : phase;
  walk.tasks = tasks;
  walk.splits = splits;
  walk.partials = partials;
  // A launch that splits rows has few groups.
  const int64_t block = spread > 1 ? uint32_t(group) / spread : group;
  walk.split = group - block * spread;
  if constexpr (kThreads == 1) {
    const int64_t end = Lesser((block + 1) * turns, tasks);
    for (int64_t task = block * turns; task < end; ++task) {
      RowProgram(StartTask(walk, task, operands, length, share), settings, numbers);
    }
  } else {
    const int64_t task = block * turns + walk.team.slot;
    RowProgram(StartTask(walk, task, operands, length, share), settings, numbers);
  }
}
