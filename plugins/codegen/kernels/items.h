// Which of a kernel's independent items a thread takes, as `RunItems` shares them out.

struct OwnItems {
  int64_t first;
  int64_t end;
};

OwnItems ItemsOfThread(int64_t group, int64_t count, int64_t share) {
  if constexpr (kThreads > 1) share = 1;
  const int64_t first = (group * kThreads + KR_THREAD) * share;
  const OwnItems own = {first, Lesser(first + share, count)};
  return own;
}

// How many of a thread's items, from the one in `column` on, lie along the innermost axis.
int64_t ItemsInLine(OwnItems own, Loops loops, int64_t column) {
  if constexpr (kThreads > 1) {
    return 1;
  } else {
    return Lesser(InnermostSize(loops) - column, own.end - own.first);
  }
}
