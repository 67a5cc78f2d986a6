// The two structs of Arrow's C data interface, and the memory layout that a format string means.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#ifndef ARROW_C_DATA_INTERFACE
#define ARROW_C_DATA_INTERFACE
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};

struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray **children, *dictionary;
  void (*release)(ArrowArray*);
  void* private_data;
};
#endif

namespace ringfeed {

enum class Kind {
  Null,
  Bool,
  Fixed,
  Binary,
  View,
  List,
  ListView,
  FixedList,
  Struct,
  SparseUnion,
  DenseUnion,
  RunEnd,
  Dictionary
};

struct Layout {
  Kind kind = Kind::Fixed;
  int64_t width = 0;  // bytes of a value, offset or index; items of a fixed-size list
  bool is_signed = true;
  std::vector<Layout> children;  // for a dictionary, its values
  std::vector<int> codes;        // a union's type code for each child

  explicit Layout(const ArrowSchema& schema) {
    parse(schema.format);
    for (int64_t i = 0; i < schema.n_children; ++i) children.emplace_back(*schema.children[i]);
    if (schema.dictionary) {
      kind = Kind::Dictionary;
      is_signed = schema.format[0] >= 'a';
      children.emplace_back(*schema.dictionary);
    }
  }

  bool has_dictionary() const {
    for (const Layout& child : children)
      if (child.has_dictionary()) return true;
    return kind == Kind::Dictionary;
  }

 private:
  void set(Kind k, int64_t w = 0) { kind = k, width = w; }

  static std::vector<int> numbers(const std::string& format) {
    std::vector<int> found;
    for (size_t at = format.find(':'); at < format.size() - 1; at = format.find(',', at + 1))
      found.push_back(std::atoi(format.c_str() + at + 1));
    return found;
  }

  void parse(const std::string& f) {
    auto starts = [&](const char* prefix) { return f.rfind(prefix, 0) == 0; };
    if (f == "n")
      set(Kind::Null);
    else if (f == "b")
      set(Kind::Bool);
    else if (f == "c" || f == "C")
      width = 1;
    else if (f == "s" || f == "S" || f == "e")
      width = 2;
    else if (f == "i" || f == "I" || f == "f")
      width = 4;
    else if (f == "l" || f == "L" || f == "g")
      width = 8;
    else if (f == "tdD" || f == "tts" || f == "ttm" || f == "tiM")
      width = 4;
    else if (f == "tin")
      width = 16;
    else if (starts("t"))
      width = 8;
    else if (starts("w:"))
      width = numbers(f).at(0);
    else if (starts("d:"))
      width = numbers(f).size() > 2 ? numbers(f)[2] / 8 : 16;
    else if (f == "z" || f == "u")
      set(Kind::Binary, 4);
    else if (f == "Z" || f == "U")
      set(Kind::Binary, 8);
    else if (f == "vz" || f == "vu")
      set(Kind::View);
    else if (f == "+l" || f == "+m")
      set(Kind::List, 4);
    else if (f == "+L")
      set(Kind::List, 8);
    else if (f == "+vl")
      set(Kind::ListView, 4);
    else if (f == "+vL")
      set(Kind::ListView, 8);
    else if (starts("+w:"))
      set(Kind::FixedList, numbers(f).at(0));
    else if (f == "+s")
      set(Kind::Struct);
    else if (f == "+r")
      set(Kind::RunEnd);
    else if (starts("+us:"))
      set(Kind::SparseUnion), codes = numbers(f);
    else if (starts("+ud:"))
      set(Kind::DenseUnion), codes = numbers(f);
    else
      throw std::invalid_argument("Arrow type '" + f + "' is unknown to ringfeed");
  }
};

}  // namespace ringfeed
