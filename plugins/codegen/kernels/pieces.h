// One piece of a fused map: map.h's kernel, with the piece's number as its formula.

constexpr int kStagedElements = 512;

// A processor's results wait in its own memory. If the loop wrote them in place, a compiler would
// have to fear that they overlap the inputs, and would not use vectors. A Word holds any result.
template <typename Word, int kPiece, int kResults, int kInputs>
void MapThroughStage(int64_t first, int64_t end, global char* const* operands, Loops loops,
                     const int64_t* sizes, const int64_t* accesses, const int64_t* numbers) {
  constexpr int kOperands = kResults + kInputs;
  int64_t strides[kOperands];
  KR_UNROLL
  for (int k = 0; k < kOperands; ++k) {
    strides[k] = accesses[k] == kFixedAccess ? 0 : sizes[k];
    if (accesses[k] == kStridedAccess) strides[k] = InnermostStride(loops, k);
  }
  for (int64_t length = 0; first < end; first += length) {
    int64_t offsets[kOperands];
    const int64_t left = InnermostSize(loops) - Locate<kOperands>(loops, first, offsets);
    length = Lesser(Lesser(left, end - first), kStagedElements);
    Word staged[kResults][kStagedElements];
    for (int64_t i = 0; i < length; ++i) {
      Bits in[kInputs];
      Bits out[kResults];
      KR_UNROLL
      for (int k = kResults; k < kOperands; ++k) {
        in[k - kResults] = Read(operands[k] + offsets[k] + i * strides[k], sizes[k]);
      }
      Compute<Word, kPiece>(in, out, nullptr, numbers, MakeFault(nullptr, 0));
      KR_UNROLL
      for (int k = 0; k < kResults; ++k) staged[k][i] = out[k].low;
    }
    KR_UNROLL
    for (int k = 0; k < kResults; ++k) {
      for (int64_t i = 0; i < length; ++i) {
        Write(operands[k] + offsets[k] + i * strides[k], sizes[k], MakeBits(staged[k][i], 0));
      }
    }
  }
}

// `extent` has the piece's first group, and then the `count` and the `share` of `Map`.
template <typename Word, int kPiece, int kResults, int kInputs, int kPack>
void MapPiece(int64_t group, const int64_t* extent, global char* const* operands, Loops loops,
              const int64_t* sizes, const int64_t* accesses, const int64_t* numbers) {
  if constexpr (kThreads == 1) {
    const int64_t first = (group - extent[0]) * extent[2];
    MapThroughStage<Word, kPiece, kResults, kInputs>(first, Lesser(first + extent[2], extent[1]),
                                                     operands, loops, sizes, accesses, numbers);
  } else {
    Map<Word, kPiece, kResults, kInputs, kPack>(group - extent[0], extent[1], extent[2], operands,
                                                loops, sizes, accesses, nullptr, numbers,
                                                MakeFault(nullptr, 0));
  }
}
