// Values as Python would write them, for messages and graph text.
#pragma once

#include <charconv>
#include <cmath>
#include <string>

#include "keyrail/sdk/tensor.h"

namespace keyrail {

// The shortest text that reads back exactly.
inline std::string FormatFloat(double number) {
  char digits[32];
  std::string text(digits, std::to_chars(digits, digits + sizeof(digits), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// "float32[2, 3]"
inline std::string FormatType(KrDType dtype, Sizes shape) {
  std::string text = Concat(DTypeName(dtype), "[");
  for (int i = 0; i < shape.size(); ++i) text += Concat(i > 0 ? ", " : "", shape[i]);
  return text + "]";
}

inline std::string FormatValue(const KrValue& value) {
  switch (value.tag) {
    case KR_NONE:
      return "None";
    case KR_BOOL:
      return value.as.i != 0 ? "True" : "False";
    case KR_INT:
      return std::to_string(value.as.i);
    case KR_UINT:
      return std::to_string(value.as.u);
    case KR_FLOAT:
      return FormatFloat(value.as.f);
    case KR_COMPLEX:
      return Concat("(", FormatFloat(value.as.parts[0]), std::signbit(value.as.parts[1]) ? "" : "+",
                    FormatFloat(value.as.parts[1]), "j)");
    case KR_DTYPE:
      return IsDType(value.as.i) ? DTypeName(static_cast<KrDType>(value.as.i)) : "<bad dtype>";
    case KR_DEVICE:
      return Concat("'", value.as.device->label, "'");
    case KR_OP:
      return value.as.op->name;
    case KR_ELLIPSIS:
      return "...";
    case KR_TENSOR:
      return FormatType(DTypeOf(value.as.tensor), ShapeOf(value.as.tensor));
    case KR_STORAGE:
    case KR_OBJECT:
      return Concat("<", value.as.object->type->name, ">");
    case KR_STRING:
      return Concat("'", StringOf(value), "'");
    case KR_LIST: {
      std::string text;
      for (const KrValue& item : ItemsOf(value)) {
        text += (text.empty() ? "" : ", ") + FormatValue(item);
      }
      return "[" + text + "]";
    }
    case KR_SLICE: {
      const auto part = [&](int i) {
        return value.as.items[i].tag == KR_NONE ? "" : FormatValue(value.as.items[i]);
      };
      return Concat(part(0), ":", part(1), part(2).empty() ? "" : ":", part(2));
    }
    default:
      return IsSymbolic(value) ? ToString(Size(kr_symbol_size(value.as.sym))) : "<bad value>";
  }
}

}  // namespace keyrail
