#include "plugins/graph/file/writer.h"

#include <algorithm>
#include <cstring>

#include "keyrail/sdk/format.h"
#include "plugins/graph/file/checksum.h"
#include "plugins/graph/file/verify.h"
#include "plugins/graph/run/autocast.h"

namespace keyrail::graph {
namespace {

template <typename T>
std::string_view BytesOf(const T& object, size_t count = sizeof(T)) {
  return {reinterpret_cast<const char*>(&object), count};
}

}  // namespace

GraphWriter::GraphWriter(const Graph& graph, std::string_view interface)
    : graph_(graph), numbers_(graph.values.size(), kNobody) {
  // The tables come first in the file, but it is the rest that fills them.
  Encoder body;
  PutSymbols(body);
  PutSources(body);
  PutNodes(body);
  PutTerms(body, graph.inputs);
  PutTerms(body, graph.outputs);
  PutTerm(body, graph.default_device != nullptr ? kr_device(graph.default_device) : kr_none());
  PutPremises(body);
  Encoder tables;
  PutOperators(tables);
  PutConstants(tables);

  program_.String(interface);
  program_.Number(devices_.items.size());
  for (const KrDevice* device : devices_.items) program_.String(device->label);
  program_.Append(tables);
  program_.Append(body);
  // Better now than when the file is all that is left.
  Verify(graph);
}

void GraphWriter::PutTerm(Encoder& out, const KrValue& term, Place place, int depth) {
  const auto put = [&](Code code) -> Encoder& {
    out.Number(static_cast<uint64_t>(code));
    return out;
  };
  switch (term.tag) {
    case KR_NONE:
    case KR_ELLIPSIS:
      put(term.tag == KR_NONE ? Code::kNone : Code::kEllipsis);
      return;
    case KR_BOOL:
      put(term.as.i != 0 ? Code::kTrue : Code::kFalse);
      return;
    case KR_INT:
      return put(Code::kInt).Signed(term.as.i);
    case KR_UINT:
      return put(Code::kUnsigned).Number(term.as.u);
    case KR_FLOAT:
      return put(Code::kFloat).Float(term.as.f);
    case KR_COMPLEX:
      put(Code::kComplex).Float(term.as.parts[0]);
      return out.Float(term.as.parts[1]);
    case KR_STRING:
      return put(Code::kString).String(StringOf(term));
    case KR_DTYPE:
      return put(Code::kDType).Number(term.as.i);
    case KR_DEVICE:
      return put(Code::kDevice).Number(devices_.IndexOf(term.as.device));
    case KR_OP:
      if (term.as.op->schema == nullptr || HasTag(term.as.op, kTagsNotInFiles)) break;
      return put(Code::kOperator).Number(operators_.IndexOf(term.as.op));
    case kExpression:
      return put(Code::kSymbolic).Number(term.as.i);
    case kReference:
      if (place == Place::kArgument) return put(Code::kValue).Number(numbers_[term.as.i]);
      return PutNewValue(put(Code::kNewValue), static_cast<ValueId>(term.as.i));
    case KR_TENSOR:
      memory_.Add(term.as.tensor, nullptr);
      on_host_.push_back(term.as.tensor);
      return put(Code::kTensor).Number(tensors_.IndexOf(term.as.tensor));
    case KR_LIST:
    case kOpenList:
    case KR_SLICE:
    case kOpenSlice:
      if (depth == kMaxTermDepth) Fail(KR_ERROR_VALUE, "an argument's lists are nested too deeply");
      if (term.tag == KR_LIST || term.tag == kOpenList) {
        put(Code::kList).Number(term.count);
      } else {
        put(Code::kSlice);
      }
      for (const KrValue& item : TermsIn(term)) PutTerm(out, item, place, depth + 1);
      return;
    default:
      break;
  }
  Fail(KR_ERROR_TYPE, "a graph file cannot hold the argument ", FormatValue(term));
}

void GraphWriter::PutTerms(Encoder& out, std::span<const KrValue> terms) {
  out.Number(terms.size());
  for (const KrValue& term : terms) PutTerm(out, term);
}

void GraphWriter::PutLayout(Encoder& out, const KrLayout& layout) {
  out.Number(layout.dtype);
  out.Number(layout.ndim);
  for (int i = 0; i < layout.ndim; ++i) PutTerm(out, TermOfSize(layout.shape[i]));
  for (int i = 0; i < layout.ndim; ++i) PutTerm(out, TermOfSize(layout.strides[i]));
  PutTerm(out, TermOfSize(layout.offset));
}

void GraphWriter::PutNewValue(Encoder& out, ValueId id) {
  numbers_[id] = num_defined_++;
  out.Number(devices_.IndexOf(graph_.values[id].device));
  PutLayout(out, graph_.values[id].layout);
}

void GraphWriter::PutSymbols(Encoder& out) {
  out.Number(graph_.variables.size());
  for (const Variable& variable : graph_.variables) {
    out.String(variable.name);
    out.String(variable.label);
    PutTerm(out, variable.example);
  }
  out.Number(graph_.expressions.size());
  for (const Expression& expression : graph_.expressions) {
    out.Number(expression.op);
    if (expression.op == KR_SYM_VARIABLE) {
      out.Number(expression.a.as.i);
    } else {
      PutTerm(out, expression.a);
      PutTerm(out, expression.b);
    }
  }
  out.Number(graph_.conditions.size());
  for (const ExpressionId condition : graph_.conditions) out.Number(condition);
}

void GraphWriter::PutSources(Encoder& out) {
  out.Number(graph_.sources.size());
  for (const Source& source : graph_.sources) {
    const bool is_literal = source.kind == Source::Kind::kLiteral;
    out.Number(source.kind == Source::Kind::kInput ? 0 : is_literal ? 2 : 1);
    out.String(source.name);
    out.String(source.label);
    PutNewValue(out, source.value);
    if (source.tensor) {
      memory_.Add(source.tensor.get(), &source);
      if (is_literal) on_host_.push_back(source.tensor.get());
    }
    out.Number(source.tensor ? tensors_.IndexOf(source.tensor.get()) + 1 : 0);
    out.Number(source.same_as + 1);
    out.Number(source.uses_offset ? 1 : 0);
    PutTerm(out, TermOfSize(source.storage_bytes));
    out.Number(source.placement.leader + 1);
    out.Signed(source.placement.distance);
  }
}

void GraphWriter::PutNodes(Encoder& out) {
  out.Number(graph_.nodes.size());
  for (const Node& node : graph_.nodes) {
    out.Number(operators_.IndexOf(node.op));
    for (const KrValue& arg : node.args) PutTerm(out, arg);
    for (const KrValue& result : node.results) PutTerm(out, result, Place::kResult);
  }
}

void GraphWriter::PutPremises(Encoder& out) {
  std::vector<size_t> with_strides;
  std::vector<std::pair<size_t, bool>> with_flags;
  for (size_t i = 0; i < graph_.sources.size(); ++i) {
    const Source& source = graph_.sources[i];
    if (!source.IsGuarded()) continue;
    if (source.exact_strides) with_strides.push_back(i);
    if (source.read_only) with_flags.emplace_back(i, *source.read_only);
  }
  out.Number(with_strides.size());
  for (const size_t index : with_strides) out.Number(index);
  out.Number(with_flags.size());
  for (const auto& [index, read_only] : with_flags) {
    out.Number(index);
    out.Number(read_only ? 1 : 0);
  }
  const Premises& premises = graph_.premises;
  out.Number(premises.sharings.size());
  for (const Sharing& sharing : premises.sharings) {
    out.Number(sharing.first);
    out.Number(sharing.second);
    out.Number(sharing.shared ? 1 : 0);
  }
  PutTerm(out, premises.autocast != KR_DTYPE_NONE ? kr_dtype(premises.autocast) : kr_none());
  const Histories& histories = premises.histories;
  const bool has_histories = !histories.outputs.empty() || !histories.sources.empty();
  out.Number((AutocastMatters(graph_) ? 1 : 0) | (premises.is_opaque ? 2 : 0) |
             (has_histories ? 4 : 0));
  if (!has_histories) return;
  for (const std::vector<bool>* flags : {&histories.sources, &histories.outputs}) {
    out.Number(flags->size());
    for (const bool flag : *flags) out.Number(flag ? 1 : 0);
  }
  out.Number(histories.writes ? 1 : 0);
}

void GraphWriter::PutOperators(Encoder& out) {
  out.Number(operators_.items.size());
  for (const KrOp* op : operators_.items) {
    const KrSchema& schema = *op->schema;
    out.String(op->name);
    out.String(schema.plugin != nullptr ? schema.plugin : "");
    out.String(schema.text);
    out.Number(schema.num_args);
    for (const KrParam& param : std::span(schema.args, schema.num_args)) {
      out.String(param.name);
      out.Number(IsWritten(param) ? 1 : 0);
      const bool has_default = (param.flags & KR_PARAM_DEFAULT) != 0;
      out.Number(has_default ? 1 : 0);
      if (has_default) PutTerm(out, param.default_value);
    }
    out.Number(schema.num_results);
    for (int i = 0; i < schema.num_results; ++i) out.Number(schema.results[i].alias + 1);
  }
}

void GraphWriter::PutConstants(Encoder& out) {
  blocks_ = memory_.Gather();
  std::vector<bool> stays_on_host(blocks_.size());
  for (const KrTensor* tensor : on_host_) stays_on_host[memory_.BlockOf(tensor)] = true;
  out.Number(blocks_.size());
  for (size_t i = 0; i < blocks_.size(); ++i) {
    out.Number(stays_on_host[i] ? 0 : devices_.IndexOf(blocks_[i].device) + 1);
    out.Number(blocks_[i].nbytes);
  }
  out.Number(tensors_.items.size());
  for (const KrTensor* tensor : tensors_.items) {
    out.Number(memory_.BlockOf(tensor));
    PutLayout(out, memory_.LayoutInBlock(tensor));
    out.Number((tensor->flags & KR_TENSOR_READ_ONLY) != 0 ? 1 : 0);
  }
}

uint64_t GraphWriter::file_bytes() const {
  uint64_t position = sizeof(FileHeader) + program_.bytes().size();
  for (const Block& block : blocks_) position += PaddingAt(position) + block.nbytes;
  return position + sizeof(uint32_t);
}

void GraphWriter::Write(WriteBytes write) const {
  const std::string& program = program_.bytes();
  FileHeader header = {{}, kFormatVersion, Checksum(program), program.size(), file_bytes(), 0};
  std::memcpy(header.magic, kMagic.data(), kMagic.size());
  header.checksum = Checksum(BytesOf(header, offsetof(FileHeader, checksum)));
  write(BytesOf(header));
  write(program);

  uint64_t position = sizeof(header) + program.size();
  uint32_t checksum = 0;
  const auto write_data = [&](std::string_view bytes) {
    write(bytes);
    checksum = Checksum(bytes, checksum);
    position += bytes.size();
  };
  // Host memory goes through it too, so that the checksum is that of the bytes that were written.
  Storage chunk;
  Check(api->storage_new(api->device_host(),
                         static_cast<KrSize>(std::min(kChunkBytes, file_bytes())), 0, chunk.Out()));
  for (const Block& block : blocks_) {
    write_data(std::string(PaddingAt(position), '\0'));
    for (const Block::Piece& piece : block.pieces) {
      for (int64_t done = 0; done < piece.nbytes; done += kChunkBytes) {
        const uint64_t count = std::min<uint64_t>(kChunkBytes, piece.nbytes - done);
        Check(api->storage_copy(chunk.get(), 0, piece.storage, piece.begin + done, count));
        write_data({static_cast<const char*>(chunk->data), count});
      }
    }
  }
  write(BytesOf(checksum));
}

}  // namespace keyrail::graph
