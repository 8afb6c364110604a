// The numbers and strings of which a graph file's program is made.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "keyrail/sdk/error.h"

namespace keyrail::graph {

[[noreturn]] void Corrupted(std::string_view why);

// Text from a file, made short and harmless enough for a message.
std::string Printable(std::string_view text);

class Encoder {
 public:
  void Number(uint64_t number);
  void Signed(int64_t number);
  void Float(double number);
  void String(std::string_view text);
  void Append(const Encoder& other) { bytes_ += other.bytes_; }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Every method fails rather than read past the end.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes), unclaimed_(bytes.size()) {}

  uint64_t Number();
  int64_t Signed();
  double Float();
  std::string_view String();
  bool Flag() { return Index(2, "flag") != 0; }
  // A number below `count`.
  int32_t Index(size_t count, const char* what);
  // The length of a sequence. Each item takes a byte of its own, so all the lengths together cannot
  // exceed the size of the input. That bounds what a reader allocates for them.
  uint32_t Length();

  bool done() const { return rest_.empty(); }

 private:
  std::string_view Take(uint64_t count);

  std::string_view rest_;
  size_t unclaimed_;
};

}  // namespace keyrail::graph
