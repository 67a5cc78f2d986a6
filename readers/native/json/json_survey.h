// Finds which kinds of value a sample holds, at each place in its rows.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "json/json_lines.h"

namespace ringfeed::json {

enum Seen : uint32_t {
  kSeenBool = 1,
  kSeenInteger = 2,
  kSeenFloat = 4,
  kSeenString = 8,
  kSeenArray = 16,
  kSeenObject = 32,
  kNotInt64 = 64,  // this and the next two: some integer doesn't fit that type
  kNotUint64 = 128,
  kNotDouble = 256,
  kUnwieldy = 512,   // too deep or too wide to be given a type
  kDisjoint = 1024,  // no object has all the keys that the objects have between them
};

inline constexpr int kMaxTypedDepth = 32;  // Arrow's own formats stop at 64 levels
inline constexpr size_t kMaxMembers = 1024, kMaxColumns = 16384, kMaxShapes = 1 << 17;

struct Shape {
  uint32_t seen = 0;
  bool wanted = true;
  size_t widest = 0;  // the most keys in one object
  std::unique_ptr<Shape> item;
  std::map<std::string, std::unique_ptr<Shape>, std::less<>> members;
  std::vector<std::pair<std::string_view, Shape*>> order;  // the members, as they first appeared
};

class Survey {
 public:
  using Names = std::set<std::string, std::less<>>;

  Shape root;
  bool bare = false;  // a line is no object, but the value of the column "value"

  Survey() = default;
  // Columns that `wanted` leaves out are only named.
  explicit Survey(Names wanted) : wanted_(std::move(wanted)), selective_(true) {}
  Survey(const Survey&) = delete;

  std::vector<Fault> add(Text data, size_t size, bool keep_going,
                         utf8::Simd widest = utf8::Simd::kAvx512) {
    const auto row = [&](Cursor& in) {
      if (keep_going) {  // a line that is left out must have no say in the types
        const Text start = in.at;
        in.skip(0);
        in.finish_line();
        in.at = start;
      }
      if (bare) {
        value(in, *member(root, "value"), 0);
      } else {
        object(in, root, 1);
      }
      in.finish_line();
    };
    return for_each_row(data, size, keep_going, bare, widest, row, [] {});
  }

 private:
  void value(Cursor& in, Shape& shape, int depth) {
    const uint8_t first = in.next();
    if ((first == '[' || first == '{') && depth >= kMaxTypedDepth) shape.seen |= kUnwieldy;
    if (!shape.wanted || shape.seen & kUnwieldy || first == 'n') return in.skip(depth);
    if (first == '{') return object(in, shape, depth + 1);
    if (first == '[') {
      shape.seen |= kSeenArray;
      if (!shape.item) {
        shape.item = std::make_unique<Shape>();
        ++shapes_;
      }
      for (bool go = in.open(']', depth + 1); go; go = in.more(']')) {
        value(in, *shape.item, depth + 1);
      }
    } else if (first == '"' || first == 't' || first == 'f') {
      shape.seen |= first == '"' ? kSeenString : kSeenBool;
      in.skip(depth);
    } else if (const Number n = in.number(); n.integer) {
      shape.seen |= kSeenInteger;
      if (!n.fits<int64_t>()) shape.seen |= kNotInt64;
      if (!n.fits<uint64_t>()) shape.seen |= kNotUint64;
      if (!n.is_exact_double()) shape.seen |= kNotDouble;
    } else {
      shape.seen |= kSeenFloat;
    }
  }

  void object(Cursor& in, Shape& shape, int depth) {
    shape.seen |= kSeenObject;
    size_t place = 0;
    for (bool go = in.open('}', depth); go; go = in.more('}'), ++place) {
      const std::string_view name = in.key();
      const bool usual = place < shape.order.size() && shape.order[place].first == name;
      Shape* child = usual ? shape.order[place].second : member(shape, name);
      if (child) {
        value(in, *child, depth);
      } else {
        in.skip(depth);
      }
    }
    shape.widest = std::max(shape.widest, place);
    shape.seen &= ~kDisjoint;
    if (shape.widest < shape.order.size()) shape.seen |= kDisjoint;
  }

  Shape* member(Shape& shape, std::string_view name) {
    if (auto found = shape.members.find(name); found != shape.members.end()) {
      return found->second.get();
    }
    const bool column = &shape == &root, selective = column && selective_;
    const bool named = selective && wanted_.count(name);
    const bool full = column ? shape.order.size() >= kMaxColumns
                             : shape.order.size() >= kMaxMembers || shapes_ >= kMaxShapes;
    if (full && !named) {
      if (!selective) shape.seen |= kUnwieldy;
      return nullptr;
    }
    const auto& [key, child] = *shape.members.emplace(name, std::make_unique<Shape>()).first;
    child->wanted = named || !selective;
    shape.order.emplace_back(key, child.get());
    ++shapes_;
    return child.get();
  }

  Names wanted_;
  bool selective_ = false;
  size_t shapes_ = 0;
};

}  // namespace ringfeed::json
