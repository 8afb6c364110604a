// Turns elements of any real dtype into unsigned *keys* that compare as the elements sort, and
// searches by them. K is uint32_t or uint64_t, and is at least as wide as the elements.

uint64_t InfinityBitsOf(int dtype) {
  if (dtype == kFloat64) return uint64_t(0x7FF) << 52;
  if (dtype == kFloat32) return 0x7F800000;
  return dtype == kFloat16 ? 0x7C00 : 0x7F80;
}

template <typename K>
K TopBitOf(int dtype) {
  return K(1) << (8 * SizeOf(dtype) - 1);
}

template <typename K>
K LastKeyOf(int dtype) {
  return TopBitOf(dtype) | (TopBitOf(dtype) - 1);
}

// In ascending order.
template <typename K>
bool IsKeyOfNan(K key, int dtype) {
  return dtype >= kFloat16 && key == LastKeyOf(dtype);
}

// From a key of ascending order to one of `order`, or back.
template <typename K>
K TurnKey(K key, int dtype, int order) {
  const bool stays =
      order == kAscendingOrder || (order == kDescendingOrder && IsKeyOfNan(key, dtype));
  return stays ? key : key ^ LastKeyOf(dtype);
}

// In ascending order. Both zeros have one key, and so have all NaNs.
template <typename K>
K KeyOfBits(K bits, int dtype) {
  const K top = TopBitOf(dtype);
  if (dtype == kBool) return bits != 0;
  if (dtype < kFloat16) return dtype < kUInt8 ? bits ^ top : bits;
  const K size = bits & (top - 1);
  if (size > K(InfinityBitsOf(dtype))) return LastKeyOf(dtype);
  return bits == size ? top + size : top - size;
}

// Whether other elements have the same key, so that `BitsOfKey` cannot tell which it was.
template <typename K>
bool IsSharedKey(K key, int dtype) {
  return IsKeyOfNan(key, dtype) || (dtype >= kFloat16 && key == TopBitOf(dtype));
}

template <typename K>
K BitsOfKey(K key, int dtype) {
  const K top = TopBitOf(dtype);
  if (dtype == kBool) return key;
  if (dtype < kFloat16) return dtype < kUInt8 ? key ^ top : key;
  return key > top ? key - top : top | (top - key);
}

template <typename K>
K KeyOfElement(global const char* address, int dtype) {
  return KeyOfBits(K(Read(address, SizeOf(dtype)).low), dtype);
}

// Answers a SearchQuestion for each of `sought`, or if it `counts_up` for 0, 1, 2 and so on. With
// `is_mixed`, one side was int64 and the other uint64, so that no negative number is found.
template <typename K>
void SearchSortedKeys(int64_t group, int64_t count, int64_t share, global const char* sorted,
                      int64_t length, global const char* sought, bool counts_up, int dtype,
                      int question, bool is_mixed, global char* out) {
  const int size = SizeOf(dtype);
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    const K key = counts_up ? KeyOfBits(K(i), dtype) : KeyOfElement(sought + i * size, dtype);
    int64_t place = 0;
    for (int64_t rest = length; rest > 0; rest >>= 1) {
      const int64_t leap = (rest + 1) >> 1;
      const K probe = KeyOfElement(sorted + (place + leap - 1) * size, dtype);
      const bool is_passed = question == kPlaceAfterEquals ? probe <= key : probe < key;
      place += leap & -int64_t(is_passed);
    }
    if (question < kWhetherFound) {
      reinterpret_cast<global int64_t*>(out)[i] = place;
    } else {
      const bool may_match = !IsKeyOfNan(key, dtype) && !(is_mixed && key < TopBitOf(dtype));
      const bool is_found =
          may_match && place < length && KeyOfElement(sorted + place * size, dtype) == key;
      out[i] = is_found == (question == kWhetherFound);
    }
  }
}
