// Joins a few tensors of one dtype.

// The loops' operands are the parts, `out`, and the distance in `out` from the start of the joined
// axis. Each part starts at its distance in `starts`, where its own offset is its `shifts`.
void JoinParts(int64_t group, int64_t count, int64_t share, global char* out,
               global char* const* parts, const int64_t* starts, const int64_t* shifts, Loops loops,
               int size) {
  constexpr int kDistance = kJoinedParts + 1;
  OwnItems own = ItemsOfThread(group, count, share);
  while (own.first < own.end) {
    int64_t places[kDistance + 1];
    int64_t length = ItemsInLine(own, loops, Locate<kDistance + 1>(loops, own.first, places));
    global const char* from = parts[0];
    int64_t from_step = 0;
    int64_t rest = 0;
    KR_UNROLL
    for (int k = 0; k < kJoinedParts; ++k) {
      if (places[kDistance] < starts[k]) continue;
      from = parts[k] + (places[k] - shifts[k]);
      from_step = InnermostStride(loops, k);
      rest = starts[k + 1] - places[kDistance];
    }
    const int64_t pace = InnermostStride(loops, kDistance);
    if (kThreads == 1 && length * pace > rest) length = rest / pace;
    global char* to = out + places[kJoinedParts];
    const int64_t to_step = InnermostStride(loops, kJoinedParts);
    for (int64_t i = 0; i < length; ++i) {
      Write(to + i * to_step, size, Read(from + i * from_step, size));
    }
    own.first += length;
  }
}
