#include "plugins/graph/file/reader.h"

#include <algorithm>

#include "plugins/graph/file/checksum.h"
#include "plugins/graph/file/coding.h"
#include "plugins/graph/file/mapped_file.h"
#include "plugins/graph/file/program.h"
#include "plugins/graph/file/verify.h"
#include "plugins/graph/passes/notes.h"
#include "plugins/graph/passes/passes.h"

namespace keyrail::graph {
namespace {

[[noreturn]] void Truncated(uint64_t file_bytes, const std::string& expected) {
  Fail(KR_ERROR_VALUE, "the graph file is truncated: it has ", file_bytes, " bytes of ", expected);
}

FileHeader ReadHeader(ReadBytes read, uint64_t file_bytes) {
  FileHeader header = {};
  const std::span bytes(reinterpret_cast<char*>(&header), std::min(sizeof(header), file_bytes));
  read(bytes);
  const std::string_view text(bytes.data(), bytes.size());
  if (!kMagic.starts_with(text.substr(0, kMagic.size()))) {
    Fail(KR_ERROR_VALUE, "this is not a Keyrail graph file, or its first bytes are corrupted");
  }
  if (file_bytes < sizeof(header)) Truncated(file_bytes, Concat("at least ", sizeof(header)));

  const uint32_t version = header.version;
  const bool intact = header.checksum == Checksum(text.substr(0, offsetof(FileHeader, checksum)));
  if (version > kFormatVersion) {
    Fail(KR_ERROR_VALUE, "the graph file has format version ", version, ", which needs a newer ",
         "Keyrail: this one reads up to version ", kFormatVersion,
         intact ? "" : "; or else it is corrupted, since its header fails its checksum");
  }
  if (!intact || version == 0) Corrupted("its header fails its checksum");
  const uint64_t expected = header.file_bytes;
  if (file_bytes < expected) Truncated(file_bytes, Concat(expected));
  if (file_bytes > expected) Corrupted(Concat(file_bytes - expected, " bytes follow its end"));
  if (file_bytes < sizeof(header) + sizeof(uint32_t) ||
      header.program_bytes > file_bytes - sizeof(header) - sizeof(uint32_t)) {
    Corrupted("its program is larger than itself");
  }
  return header;
}

// `file` and `mapped` are null unless blocks may be mapped. False if some are, which leaves the
// checksum for later.
bool ReadBlocks(ReadBytes read, uint64_t position, std::span<const Storage> blocks, InputFile* file,
                MappedFile* mapped) {
  // The checksum is that of the bytes since the last mapped block.
  uint32_t checksum = 0;
  uint64_t gap_start = position;
  bool has_skipped = false;
  const auto read_data = [&](void* to, uint64_t count) {
    read({static_cast<char*>(to), count});
    checksum = Checksum({static_cast<char*>(to), count}, checksum);
    position += count;
  };
  Storage chunk;
  for (const Storage& block : blocks) {
    char padding[64];
    read_data(padding, PaddingAt(position));
    if (mapped != nullptr && MappedFile::Of(block.get())) {
      mapped->NoteGap(std::exchange(checksum, 0), position - gap_start);
      file->Skip(block->nbytes);
      gap_start = position += block->nbytes;
      has_skipped = true;
      continue;
    }
    const bool has_data = (block->flags & KR_STORAGE_NO_DATA) == 0;
    for (int64_t done = 0; done < block->nbytes; done += kChunkBytes) {
      const uint64_t count = std::min<uint64_t>(kChunkBytes, block->nbytes - done);
      if (has_data && IsHost(block->device)) {
        read_data(static_cast<char*>(block->data) + done, count);
        continue;
      }
      if (!chunk) Check(api->storage_new(api->device_host(), kChunkBytes, 0, chunk.Out()));
      read_data(chunk->data, count);
      if (has_data) Check(api->storage_copy(block.get(), done, chunk.get(), 0, count));
    }
  }
  uint32_t expected = 0;
  read({reinterpret_cast<char*>(&expected), sizeof(expected)});
  if (has_skipped) {
    mapped->NoteGap(checksum, position - gap_start);
    mapped->Expect(expected);
  } else if (checksum != expected) {
    Corrupted("its constants fail their checksum");
  }
  return !has_skipped;
}

// The items of the JSON array with which the text starts. None if it is not one, or is too deep.
std::vector<std::string_view> JsonItems(std::string_view text) {
  constexpr int kDeepest = 3000;  // Python writes none that deep.
  std::vector<std::string_view> items;
  if (!text.starts_with('[')) return items;
  int depth = 1;
  bool in_string = false;
  for (size_t i = 1, start = 1; i < text.size() && depth < kDeepest; ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    in_string ^= c == '"';
    if (in_string) continue;
    depth += (c == '[' ? 1 : 0) - (c == ']' ? 1 : 0);
    if (depth > 1 || (depth == 1 && c != ',')) continue;
    items.push_back(text.substr(start, i - start));
    if (depth == 0) return items;
    start = i + 1;
  }
  return {};
}

// The leaves of the interface's `result`, in order. docs/reference/graph-files.md has its words.
std::vector<std::string_view> LeavesOfResult(std::string_view interface) {
  constexpr std::string_view kKey = "\"result\":";
  const size_t start = interface.find(kKey);
  if (start == std::string_view::npos) return {};
  std::vector<std::string_view> leaves;
  for (std::vector trees = {interface.substr(start + kKey.size())}; !trees.empty();) {
    const std::string_view tree = trees.back();
    trees.pop_back();
    const std::vector<std::string_view> items = JsonItems(tree);
    const std::string_view word = items.empty() ? "" : items[0];
    const bool has_name = word == "\"named_tuple\"" || word == "\"dataclass\"";
    const bool has_keys = word.ends_with("dict\"") || word == "\"dataclass\"";
    if (!has_name && !has_keys && word != "\"tuple\"" && word != "\"list\"") {
      leaves.push_back(tree);
      continue;
    }
    for (size_t i = items.size(); i > (has_name ? 3 : 1); --i) {
      const std::vector pair = has_keys ? JsonItems(items[i - 1]) : std::vector{items[i - 1]};
      if (!pair.empty()) trees.push_back(pair.back());
    }
  }
  return leaves;
}

// Earlier files have the histories in the interface: `"opaque":[[inputs],[results],writes]`, where
// a string could not hold those bare quotes. Each is a JSON boolean.
void ReadOpaqueFromInterface(std::string_view interface, Graph& graph) {
  const size_t start = interface.find("\"opaque\":[");
  if (start == std::string_view::npos) return;
  std::vector<bool> lists[3];
  size_t list = 0;
  for (size_t i = start; i < interface.size() && list < std::size(lists); ++i) {
    if (interface[i] == ']') ++list;
    if (interface[i] == 't' || interface[i] == 'f') lists[list].push_back(interface[i] == 't');
  }
  auto& [inputs, results, writes] = lists;
  // There each leaf of the result has one, and here only the tensors.
  const std::vector<std::string_view> leaves = LeavesOfResult(interface);
  if (leaves.size() != results.size()) Corrupted("it does not say which results had a history");
  std::vector<bool> outputs;
  for (size_t i = 0, next = 0; i < leaves.size() && next < graph.outputs.size(); ++i) {
    if (leaves[i].starts_with("[\"slot\"]") && graph.outputs[next++].tag == kReference) {
      outputs.push_back(results[i]);
    }
  }
  graph.premises.is_opaque = true;
  graph.premises.histories = {inputs, outputs, writes != std::vector{false}};
}

LoadedGraph Read(ReadBytes read, uint64_t file_bytes, const ReadOptions& options, InputFile* file) {
  const std::shared_ptr<MappedFile> mapped = file != nullptr ? MappedFile::Open(*file) : nullptr;
  const FileHeader header = ReadHeader(read, file_bytes);
  std::string bytes(header.program_bytes, '\0');
  read(bytes);
  if (Checksum(bytes) != header.program_checksum) Corrupted("its program fails its checksum");

  const uint64_t data_start = sizeof(header) + bytes.size();
  const auto map = [&](uint64_t position, uint64_t nbytes) {
    return mapped ? mapped->Map(*file, position, nbytes) : nullptr;
  };
  Program program =
      ParseProgram(bytes, header.version, data_start, file_bytes - sizeof(uint32_t), options, map);
  Graph& graph = Unwrap<Graph>(program.loaded.graph.get());
  Object separate;
  if (header.version == 1 || graph.premises.is_opaque) {
    ReadOpaqueFromInterface(program.loaded.interface, graph);
  }
  try {
    graph.Seal();
    Verify(graph);
    separate = SeparateOriginal(graph);
  } catch (const Error& error) {
    if (error.code() != KR_ERROR_VALUE) throw;
    Corrupted(error.what());
  }
  const bool is_checked = ReadBlocks(read, data_start, program.blocks, file, mapped.get());
  Object& loaded = program.loaded.graph;
  if (separate) loaded = std::move(separate);
  if (options.device != nullptr) loaded = Relocate(Unwrap<Graph>(loaded.get()), options.device);
  if (!is_checked) Unwrap<Graph>(loaded.get()).loaded_from = mapped;
  return std::move(program.loaded);
}

}  // namespace

LoadedGraph ReadGraph(ReadBytes read, uint64_t file_bytes, const ReadOptions& options) {
  return Read(read, file_bytes, options, nullptr);
}

LoadedGraph ReadGraph(InputFile& file, const ReadOptions& options) {
  const bool may_map =
      options.captured && (options.device == nullptr || options.device == api->device_host());
  const auto read = [&](std::span<char> bytes) { file.Read(bytes); };
  return Read(read, file.size(), options, may_map ? &file : nullptr);
}

}  // namespace keyrail::graph
