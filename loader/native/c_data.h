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
    for (const Layout& child : children) {
      if (child.has_dictionary()) return true;
    }
    return kind == Kind::Dictionary;
  }

 private:
  void set(Kind new_kind, int64_t new_width = 0) {
    kind = new_kind;
    width = new_width;
  }

  void set_union(Kind new_kind, const std::string& format) {
    set(new_kind);
    codes = numbers(format);
  }

  static std::vector<int> numbers(const std::string& format) {
    std::vector<int> found;
    for (size_t at = format.find(':'); at < format.size() - 1; at = format.find(',', at + 1)) {
      found.push_back(std::atoi(format.c_str() + at + 1));
    }
    return found;
  }

  void parse(const std::string& f) {
    auto starts = [&](const char* prefix) { return f.rfind(prefix, 0) == 0; };
    if (f == "n") return set(Kind::Null);
    if (f == "b") return set(Kind::Bool);
    if (f == "c" || f == "C") return set(Kind::Fixed, 1);
    if (f == "s" || f == "S" || f == "e") return set(Kind::Fixed, 2);
    if (f == "i" || f == "I" || f == "f") return set(Kind::Fixed, 4);
    if (f == "l" || f == "L" || f == "g") return set(Kind::Fixed, 8);
    if (f == "tdD" || f == "tts" || f == "ttm" || f == "tiM") return set(Kind::Fixed, 4);
    if (f == "tin") return set(Kind::Fixed, 16);
    if (starts("t")) return set(Kind::Fixed, 8);
    if (starts("w:")) return set(Kind::Fixed, numbers(f).at(0));
    if (starts("d:")) return set(Kind::Fixed, numbers(f).size() > 2 ? numbers(f)[2] / 8 : 16);
    if (f == "z" || f == "u") return set(Kind::Binary, 4);
    if (f == "Z" || f == "U") return set(Kind::Binary, 8);
    if (f == "vz" || f == "vu") return set(Kind::View);
    if (f == "+l" || f == "+m") return set(Kind::List, 4);
    if (f == "+L") return set(Kind::List, 8);
    if (f == "+vl") return set(Kind::ListView, 4);
    if (f == "+vL") return set(Kind::ListView, 8);
    if (starts("+w:")) return set(Kind::FixedList, numbers(f).at(0));
    if (f == "+s") return set(Kind::Struct);
    if (f == "+r") return set(Kind::RunEnd);
    if (starts("+us:")) return set_union(Kind::SparseUnion, f);
    if (starts("+ud:")) return set_union(Kind::DenseUnion, f);
    throw std::invalid_argument("Arrow type '" + f + "' is unknown to ringfeed");
  }
};

}  // namespace ringfeed
