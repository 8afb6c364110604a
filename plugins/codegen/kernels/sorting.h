// Sorts lines of a tensor. Each line is cut into *tiles*, which are sorted on their own and then
// merged in pairs. What moves is an *entry*: a key of order_keys.h with the element's index. No two
// entries of a line are equal, so every method gives the one stable order.

template <typename K>
using SortEntry = conditional_t<sizeof(K) == 4, uint64_t, Bits>;

template <typename K>
SortEntry<K> MakeSortEntry(K key, int64_t index) {
  if constexpr (sizeof(K) == 4) {
    return uint64_t(key) << 32 | uint32_t(index);
  } else {
    return MakeBits(index, key);
  }
}

template <typename K>
K KeyOfEntry(SortEntry<K> entry) {
  if constexpr (sizeof(K) == 4) {
    return entry >> 32;
  } else {
    return entry.high;
  }
}

template <typename K>
int64_t IndexOfEntry(SortEntry<K> entry) {
  if constexpr (sizeof(K) == 4) {
    return uint32_t(entry);
  } else {
    return entry.low;
  }
}

template <typename K>
bool EntryPrecedes(SortEntry<K> a, SortEntry<K> b) {
  if constexpr (sizeof(K) == 4) {
    return a < b;
  } else {
    return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low));
  }
}

// A tensor's lines, or with no dtype the entries that an earlier launch kept. Of each tile, the
// first `keep` entries are kept, which makes `kept` for a line.
struct SortJob {
  global const char* x;
  Loops lines;
  int64_t step;
  int dtype;
  int order;
  int64_t length;
  int64_t tile;
  int64_t keep;
  int64_t kept;
};

struct SortTile {
  global const char* line;
  int64_t first;  // In its line.
  int64_t length;
  int64_t place;  // Among the kept entries of all lines.
};

SortTile TileOfJob(SortJob job, int64_t number) {
  const int64_t tiles = (job.length + job.tile - 1) / job.tile;
  const int64_t line = number / tiles;
  const int64_t within = number - line * tiles;
  const int64_t offset =
      job.dtype == kNoDType ? line * job.length * job.step : OffsetAt(job.lines, line);
  const SortTile tile = {job.x + offset, within * job.tile,
                         Lesser(job.tile, job.length - within * job.tile),
                         line * job.kept + within * job.keep};
  return tile;
}

template <typename K>
SortEntry<K> EntryOfTile(SortJob job, SortTile tile, int64_t i) {
  global const char* address = tile.line + (tile.first + i) * job.step;
  if (job.dtype == kNoDType) return *reinterpret_cast<global const SortEntry<K>*>(address);
  return MakeSortEntry(TurnKey(KeyOfElement(address, job.dtype), job.dtype, job.order),
                       tile.first + i);
}

// A bitonic sort in shared memory. `tile` is a power of two, and a group fills its `slots` with as
// many tiles as fit, out of `count`.
template <typename K>
void SortTilesTogether(int64_t group, int64_t count, int slots, global const char* x, Loops lines,
                       int64_t step, int dtype, int order, int64_t length, int tile, int keep,
                       int64_t kept, global SortEntry<K>* out, local SortEntry<K>* shared) {
  const SortJob job = {x, lines, step, dtype, order, length, tile, keep, kept};
  const int64_t first_tile = group * (slots / tile);
  for (int slot = KR_THREAD; slot < slots; slot += kThreads) {
    const SortTile own = TileOfJob(job, Lesser(first_tile + slot / tile, count - 1));
    const int i = slot & (tile - 1);
    shared[slot] = i < own.length ? EntryOfTile(job, own, i) : MakeSortEntry(~K(0), -1);
  }
  KR_BARRIER();
  int width = 2;
  int gap = 1;
  do {
    for (int pair = KR_THREAD; pair < slots / 2; pair += kThreads) {
      const int low = 2 * pair - (pair & (gap - 1));
      // The first step of a width compares mirror images, so that every run ascends.
      const int high = 2 * gap == width ? low ^ (width - 1) : low + gap;
      const SortEntry<K> a = shared[low];
      const SortEntry<K> b = shared[high];
      if (EntryPrecedes(b, a)) {
        shared[low] = b;
        shared[high] = a;
      }
    }
    if (gap == 1) width *= 2;
    gap = gap == 1 ? width / 2 : gap / 2;
    KR_BARRIER();
  } while (width <= tile);
  for (int slot = KR_THREAD; slot < slots; slot += kThreads) {
    const int64_t number = first_tile + slot / tile;
    const SortTile own = TileOfJob(job, Lesser(number, count - 1));
    const int i = slot & (tile - 1);
    if (number < count && i < keep && i < own.length) out[own.place + i] = shared[slot];
  }
}

// Puts an entry into a heap whose top is the last in order, at `hole` or below.
template <typename K>
void SiftEntryDown(global SortEntry<K>* heap, int64_t length, int64_t hole, SortEntry<K> entry) {
  for (int64_t child = 2 * hole + 1; child < length; child = 2 * hole + 1) {
    if (child + 1 < length) child += EntryPrecedes(heap[child], heap[child + 1]);
    if (EntryPrecedes(heap[child], entry)) break;
    heap[hole] = heap[child];
    hole = child;
  }
  heap[hole] = entry;
}

// Sorts the first few entries of a tile into `heap`.
template <typename K>
void SelectFromTile(SortJob job, SortTile tile, global SortEntry<K>* heap) {
  constexpr int kStretch = 64;
  const int64_t keep = Lesser(job.keep, tile.length);
  for (int64_t i = keep - 1; i >= 0; --i) SiftEntryDown(heap, keep, i, EntryOfTile(job, tile, i));
  for (int64_t first = keep; first < tile.length; first += kStretch) {
    // Few stretches have anything for the heap, and this loop finds that out with vectors.
    const int64_t end = Lesser(first + kStretch, tile.length);
    const K worst = KeyOfEntry(heap[0]);
    int better = 0;
    for (int64_t i = first; i < end; ++i) better += KeyOfEntry(EntryOfTile(job, tile, i)) < worst;
    for (int64_t i = first; better > 0 && i < end; ++i) {
      const SortEntry<K> entry = EntryOfTile(job, tile, i);
      if (EntryPrecedes(entry, heap[0])) SiftEntryDown(heap, keep, 0, entry);
    }
  }
  for (int64_t i = keep - 1; i > 0; --i) {
    const SortEntry<K> entry = heap[i];
    heap[i] = heap[0];
    SiftEntryDown(heap, i, 0, entry);
  }
}

// For a few entries. It has no branch to mispredict, and compares with vectors.
template <typename K>
void SortEntriesByCounting(global SortEntry<K>* entries, global SortEntry<K>* spare,
                           int64_t length) {
  for (int64_t i = 0; i < length; ++i) spare[i] = entries[i];
  for (int64_t i = 0; i < length; ++i) {
    const SortEntry<K> entry = spare[i];
    int64_t place = 0;
    for (int64_t j = 0; j < length; ++j) place += EntryPrecedes(spare[j], entry);
    entries[place] = entry;
  }
}

// A radix sort, for entries whose equal keys are in order. It skips the bytes that never vary.
template <typename K>
void SortEntriesByBytes(global SortEntry<K>* entries, global SortEntry<K>* spare, int64_t length) {
  K varying = 0;
  for (int64_t i = 0; i < length; ++i) varying |= KeyOfEntry(entries[i]) ^ KeyOfEntry(entries[0]);
  global SortEntry<K>* from = entries;
  for (int shift = 0; varying != 0; shift += 8, varying >>= 8) {
    if ((varying & 255) == 0) continue;
    global SortEntry<K>* to = from == entries ? spare : entries;
    int64_t places[256];
    for (int digit = 0; digit < 256; ++digit) places[digit] = 0;
    for (int64_t i = 0; i < length; ++i) ++places[KeyOfEntry(from[i]) >> shift & 255];
    int64_t total = 0;
    for (int digit = 0; digit < 256; ++digit) {
      total += places[digit];
      places[digit] = total - places[digit];
    }
    for (int64_t i = 0; i < length; ++i) {
      const SortEntry<K> entry = from[i];
      to[places[KeyOfEntry(entry) >> shift & 255]++] = entry;
    }
    from = to;
  }
  if (from == entries) return;
  for (int64_t i = 0; i < length; ++i) entries[i] = spare[i];
}

// For groups of one thread. An item is a tile. `spare` is as long as `out`.
template <typename K>
void SortTilesAlone(int64_t group, int64_t count, int64_t share, global const char* x, Loops lines,
                    int64_t step, bool is_dense, int dtype, int order, int64_t length, int64_t tile,
                    bool selects, int64_t keep, int64_t kept, global SortEntry<K>* out,
                    global SortEntry<K>* spare) {
  constexpr int kLongestCounted = 128;
  const SortJob job = {x,    lines, is_dense ? SizeOf(dtype) : step, dtype, order, length, tile,
                       keep, kept};
  const OwnItems items = ItemsOfThread(group, count, share);
  global SortEntry<K>* own_spare = spare + TileOfJob(job, items.first).place;
  for (int64_t number = items.first; number < items.end; ++number) {
    const SortTile own = TileOfJob(job, number);
    global SortEntry<K>* entries = out + own.place;
    if (selects) {
      SelectFromTile(job, own, entries);
      continue;
    }
    for (int64_t i = 0; i < own.length; ++i) entries[i] = EntryOfTile(job, own, i);
    if (own.length <= kLongestCounted) {
      SortEntriesByCounting(entries, own_spare, own.length);
    } else {
      SortEntriesByBytes(entries, own_spare, own.length);
    }
  }
}

// Two sorted runs lie end to end, and the second starts at `middle`. This gives how many of the
// first `taken` entries of their merger come from the first run.
template <typename K>
int64_t SplitOfMerge(global const SortEntry<K>* runs, int64_t middle, int64_t end, int64_t taken) {
  int64_t low = Greater(0, taken - (end - middle));
  int64_t high = Lesser(taken, middle);
  while (low < high) {
    const int64_t guess = (low + high) >> 1;
    if (EntryPrecedes(runs[guess], runs[middle + taken - 1 - guess])) {
      low = guess + 1;
    } else {
      high = guess;
    }
  }
  return low;
}

// The parts of two runs that make up a chunk of their merger.
template <typename K>
struct MergeChunk {
  global const SortEntry<K>* left;
  global const SortEntry<K>* right;
  int64_t left_length;
  int64_t right_length;
};

template <typename K>
void MergeAlone(MergeChunk<K> chunk, global SortEntry<K>* out) {
  int64_t i = 0;
  int64_t j = 0;
  while (i < chunk.left_length && j < chunk.right_length) {
    const bool is_left = EntryPrecedes(chunk.left[i], chunk.right[j]);
    out[i + j] = *(is_left ? chunk.left + i : chunk.right + j);
    i += is_left;
    j += !is_left;
  }
  for (; i < chunk.left_length; ++i) out[i + j] = chunk.left[i];
  for (; j < chunk.right_length; ++j) out[i + j] = chunk.right[j];
}

// An entry's place is its place in its own run, plus how many of the other run precede it.
template <typename K>
void MergeTogether(MergeChunk<K> chunk, global SortEntry<K>* out, local SortEntry<K>* shared) {
  const int middle = chunk.left_length;
  const int end = middle + chunk.right_length;
  for (int i = KR_THREAD; i < end; i += kThreads) {
    shared[i] = *(i < middle ? chunk.left + i : chunk.right + (i - middle));
  }
  KR_BARRIER();
  for (int i = KR_THREAD; i < end; i += kThreads) {
    const SortEntry<K> entry = shared[i];
    int place = i < middle ? middle : 0;
    for (int rest = i < middle ? end - middle : middle; rest > 0; rest >>= 1) {
      const int leap = (rest + 1) >> 1;
      if (EntryPrecedes(shared[place + leap - 1], entry)) place += leap;
    }
    out[i + place - middle] = entry;
  }
}

// Merges pairs of runs in lines of `length` entries. A group writes `chunk` entries.
template <typename K>
void MergeSortedRuns(int64_t group, global const SortEntry<K>* from, global SortEntry<K>* to,
                     int64_t length, int64_t run, int64_t chunk, local SortEntry<K>* shared) {
  const int64_t chunks = (2 * run + chunk - 1) / chunk;
  const int64_t pairs = (length + 2 * run - 1) / (2 * run);
  const int64_t start = group / chunks % pairs * 2 * run;
  const int64_t place = group / chunks / pairs * length + start;
  const int64_t end = Lesser(2 * run, length - start);
  const int64_t middle = Lesser(run, end);
  const int64_t before = Lesser(group % chunks * chunk, end);
  const int64_t after = Lesser(before + chunk, end);
  global const SortEntry<K>* runs = from + place;
  const int64_t left = SplitOfMerge(runs, middle, end, before);
  const int64_t left_length = SplitOfMerge(runs, middle, end, after) - left;
  const MergeChunk<K> own = {runs + left, runs + (middle + before - left), left_length,
                             after - before - left_length};
  if constexpr (kThreads == 1) {
    MergeAlone(own, to + (place + before));
  } else {
    MergeTogether(own, to + (place + before), shared);
  }
}

// Writes row-major results. The loops' operands are the start of the line in `x`, and the entry.
template <typename K>
void WriteSorted(int64_t group, int64_t count, int64_t share, global const SortEntry<K>* entries,
                 global const char* x, Loops loops, int64_t step, int dtype, int order,
                 bool has_values, global char* values, bool has_indices, global int64_t* indices) {
  const int size = SizeOf(dtype);
  OwnItems own = ItemsOfThread(group, count, share);
  while (own.first < own.end) {
    int64_t places[2];
    const int64_t length = ItemsInLine(own, loops, Locate<2>(loops, own.first, places));
    for (int64_t i = 0; i < length; ++i) {
      const SortEntry<K> entry = entries[places[1] + i * InnermostStride(loops, 1)];
      if (has_indices) indices[own.first + i] = IndexOfEntry(entry);
      if (!has_values) continue;
      const K key = TurnKey(KeyOfEntry(entry), dtype, order);
      const int64_t place = places[0] + i * InnermostStride(loops, 0) + IndexOfEntry(entry) * step;
      Write(values + (own.first + i) * size, size,
            IsSharedKey(key, dtype) ? Read(x + place, size) : MakeBits(BitsOfKey(key, dtype), 0));
    }
    own.first += length;
  }
}
