// The columns that Examples are decoded into. A plan never changes, so threads may share it.
#pragma once

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tfrecord/example.h"

namespace ringfeed::example {

// A level of nesting is a fixed size, or one of these.
constexpr int64_t kList = -1, kLargeList = -2;

// Nulls take room that the file doesn't, so a frame's size puts no bound on its batch's.
constexpr size_t kMaxBatchBytes = size_t{4} << 30;

[[noreturn]] inline void too_large() { throw std::overflow_error("the batch is too large"); }

inline size_t bounded_product(size_t a, size_t b) {
  size_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBatchBytes) too_large();
  return product;
}

// How one Feature's values fill a column's levels, from some depth down.
struct Shape {
  bool possible = false;  // only the first of those levels may vary in size
  bool ragged = false;    // and it does
  size_t width = 1;       // the product of the fixed sizes

  bool takes(size_t count) const {
    return ragged ? width == 1 || count % width == 0 : count == width;
  }
  size_t items(size_t count) const { return width == 1 ? count : count / width; }
};

struct Column {
  Kind kind;                    // kNoKind is Arrow's null type
  bool text;                    // bytes must be UTF-8
  bool large;                   // bytes have 64-bit offsets
  std::vector<int64_t> levels;  // outermost first; none for a scalar
  Shape shapes[2];              // for a feature, and for a step of a feature list

  Column(Kind kind, bool text, bool large, std::vector<int64_t> nesting)
      : kind(kind), text(text), large(large), levels(std::move(nesting)) {
    if (kind > kInt64) throw std::invalid_argument("no such kind");
    for (size_t depth = 0; depth < 2 && depth <= levels.size(); ++depth) {
      Shape& shape = shapes[depth];
      shape.possible = true;
      for (size_t i = depth; i < levels.size(); ++i) {
        if (levels[i] > 0) {
          shape.width = bounded_product(shape.width, levels[i]);
        } else if (levels[i] != kList && levels[i] != kLargeList) {
          throw std::invalid_argument("no such level");
        } else if (i == depth) {
          shape.ragged = true;
        } else {
          shape.possible = false;
        }
      }
    }
    if (!shapes[0].possible && !shapes[1].possible) throw std::invalid_argument("no such shape");
  }
};

struct Plan {
  using Routes = std::map<std::string, uint32_t, std::less<>>;  // from a key to its column

  std::vector<Column> columns;
  Routes context;
  std::optional<Routes> feature_lists;  // absent for Examples

  // The key's column, or -1.
  int64_t route(Part part, Span key) const {
    const Routes& routes = part == kContext ? context : *feature_lists;
    const auto found = routes.find(key.text());
    if (found == routes.end()) return -1;
    if (found->second >= columns.size()) throw std::invalid_argument("no such column");
    return found->second;
  }
};

}  // namespace ringfeed::example
