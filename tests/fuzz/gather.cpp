// The gather, on nested arrays of every layout, whose offsets, indices and type codes may be wrong.
// Buffers have their right sizes, and a string array's last offset is sound, as Arrow checks those.
#include "gather/gather.h"

#include <string>

#include "check.h"
#include "choices.h"

using namespace ringfeed;
using fuzz::Choices;

namespace {

Layout layout_of(const char* format) {
  ArrowSchema schema{};
  schema.format = format;
  return Layout(schema);
}

Layout any_layout(Choices& choose, int depth) {
  const char* const formats[] = {
      "n", "b",  "c",  "s",  "i",   "l",   "w:3",  "w:20", "w:40", "w:70",    "w:600",   "z",
      "Z", "vz", "+l", "+L", "+vl", "+vL", "+w:1", "+w:3", "+s",   "+us:2,5", "+ud:2,5", "+r"};
  constexpr int kFlat = 14, kAll = std::size(formats);
  if (depth && choose.below(8) == 0) {
    const char* const indices[] = {"c", "s", "i", "l"};
    Layout layout = layout_of(indices[choose.below(4)]);
    layout.kind = Kind::Dictionary;
    layout.children.push_back(any_layout(choose, depth - 1));
    return layout;
  }
  const int index = choose.below(depth ? kAll : kFlat);
  Layout layout = layout_of(formats[index]);
  if (layout.kind == Kind::RunEnd) layout.children.push_back(layout_of("i"));
  if (index >= kFlat) layout.children.push_back(any_layout(choose, depth - 1));
  if (layout.kind == Kind::Struct || !layout.codes.empty()) {
    layout.children.push_back(any_layout(choose, depth - 1));
  }
  return layout;
}

class Arrays {
 public:
  bool spoilt = false;

  explicit Arrays(Choices& choose) : choose_(choose) {}

  ArrowArray* make(const Layout& layout, int64_t length) {
    Node& node = nodes_.emplace_back();
    node.array.length = length;
    node.array.offset = choose_.below(4);
    const int64_t total = node.array.offset + length;
    if (layout.kind != Kind::Null && layout.kind != Kind::RunEnd && layout.codes.empty()) {
      node.buffers.push_back(choose_.flag() ? choose_.bits(total) : nullptr);
      node.array.null_count = -1;
    }
    fill(node, layout, total);
    return finished(node);
  }

 private:
  struct Node {
    ArrowArray array{};
    std::vector<const void*> buffers;
    std::vector<ArrowArray*> children;
  };

  static ArrowArray* finished(Node& node) {
    node.array.n_buffers = node.buffers.size();
    node.array.buffers = node.buffers.data();
    node.array.n_children = node.children.size();
    node.array.children = node.children.data();
    return &node.array;
  }

  void add(Node& node, std::vector<int64_t> values, size_t width, size_t spared_at_end = 0) {
    spoilt |= choose_.spoil(values, spared_at_end);
    node.buffers.push_back(choose_.integers(values, width));
  }

  std::vector<int64_t> each_below(int64_t count, int64_t bound) {
    std::vector<int64_t> values(count);
    for (int64_t& value : values) value = choose_.below(bound);
    return values;
  }

  void add_children(Node& node, const Layout& layout, int64_t length) {
    for (const Layout& child : layout.children) node.children.push_back(make(child, length));
  }

  void fill(Node& node, const Layout& layout, int64_t total) {
    switch (layout.kind) {
      case Kind::Null:
        return;
      case Kind::Bool:
        return node.buffers.push_back(choose_.bits(total));
      case Kind::Fixed:
        return node.buffers.push_back(choose_.bytes(total * layout.width));
      case Kind::Binary: {
        const auto offsets = choose_.offsets(total, 0, choose_.flag() ? 2 : 40);
        add(node, offsets, layout.width, 1);
        return node.buffers.push_back(choose_.bytes(offsets.back()));
      }
      case Kind::View:
        return add_views(node, total);
      case Kind::List: {
        const auto offsets = choose_.offsets(total, 0, 3);
        add(node, offsets, layout.width);
        return add_children(node, layout, offsets.back());
      }
      case Kind::ListView:
        add(node, each_below(total, 8), layout.width);
        add(node, each_below(total, 4), layout.width);
        return add_children(node, layout, 10);
      case Kind::FixedList:
        return add_children(node, layout, total * layout.width);
      case Kind::Struct:
        return add_children(node, layout, total);
      case Kind::SparseUnion:
      case Kind::DenseUnion:
        return add_members(node, layout, total);
      case Kind::RunEnd:
        return add_runs(node, layout, total);
      case Kind::Dictionary:
        add(node, each_below(total, 5), layout.width);
        node.array.dictionary = make(layout.children[0], 5);
    }
  }

  void add_views(Node& node, int64_t total) {
    std::vector<int64_t> words;
    for (int64_t row = 0; row < total; ++row) {
      words.insert(words.end(),
                   {choose_.below(30), choose_.byte(), choose_.below(2), choose_.below(10)});
    }
    add(node, words, 4);
    for (int i = 0; i < 2; ++i) node.buffers.push_back(choose_.bytes(38));
    node.buffers.push_back(choose_.integers({38, 38}, 8));
  }

  void add_members(Node& node, const Layout& layout, int64_t total) {
    std::vector<int64_t> codes = each_below(total, 2);
    for (int64_t& code : codes) code = layout.codes[code];
    add(node, codes, 1);
    if (layout.kind == Kind::SparseUnion) return add_children(node, layout, total);
    add(node, each_below(total, 6), 4);
    add_children(node, layout, 6);
  }

  void add_runs(Node& node, const Layout& layout, int64_t total) {
    std::vector<int64_t> ends;
    for (int64_t end = 0; end < total;) ends.push_back(end += 1 + choose_.below(4));
    Node& child = nodes_.emplace_back();
    child.array.length = ends.size();
    child.buffers.push_back(nullptr);
    add(child, ends, 4);
    node.children = {finished(child), make(layout.children[1], ends.size())};
  }

  Choices& choose_;
  std::deque<Node> nodes_;
};

std::string text_of(const Layout& layout, Column column, int64_t row);

std::string items_of(const Layout& layout, const ArrowArray* array, int64_t start, int64_t count) {
  std::string text = "[";
  for (int64_t i = 0; i < count; ++i)
    text += text_of(layout, {array, array->offset}, start + i) + ",";
  return text + "]";
}

// A row's value, read as the format's specification has it.
std::string text_of(const Layout& layout, Column column, int64_t row) {
  CHECK(0 <= row && row < column.array->length);
  const int64_t at = column.offset + row, width = layout.width;
  auto child = [&](size_t index, int64_t start, int64_t count = 1) {
    return items_of(layout.children[index], column.array->children[index], start, count);
  };
  auto bytes = [&](int buffer, int64_t start, int64_t size) {
    return size ? std::string(column.buffer<char>(buffer) + start, size) : "";
  };
  if (layout.kind == Kind::Null) return "null";
  if (layout.kind == Kind::RunEnd) {
    const Column ends{column.array->children[0], column.array->children[0]->offset};
    int64_t run = 0;
    while (ends.integer(1, 4, run) <= at) ++run;
    return child(1, run);
  }
  if (!layout.codes.empty()) {
    const size_t member = column.integer(0, 1, row) == layout.codes[0] ? 0 : 1;
    return child(member, layout.kind == Kind::DenseUnion ? column.integer(1, 4, row) : at);
  }
  if (!column.valid(row)) return "null";
  auto number = [&](int buffer, int64_t step = 0) {
    return column.integer(buffer, width, row + step);
  };
  switch (layout.kind) {
    case Kind::Bool:
      return column.bit(1, row) ? "true" : "false";
    case Kind::Fixed:
      return bytes(1, at * width, width);
    case Kind::Binary:
      return bytes(2, number(1), number(1, 1) - number(1));
    case Kind::View: {
      const int32_t* view = column.buffer<int32_t>(1) + 4 * at;
      return view[0] <= 12 ? bytes(1, 16 * at + 4, view[0]) : bytes(2 + view[2], view[3], view[0]);
    }
    case Kind::List:
      return child(0, number(1), number(1, 1) - number(1));
    case Kind::ListView:
      return child(0, number(1), number(2));
    case Kind::FixedList:
      return child(0, at * width, width);
    case Kind::Struct:
      return child(0, at) + child(1, at);
    default:
      return items_of(layout.children[0], column.array->dictionary, number(1), 1);
  }
}

Rows any_rows(Choices& choose, const std::vector<int64_t>& lengths) {
  Rows rows;
  if (choose.flag()) {
    int64_t total = 0;
    for (const int64_t length : lengths) total += length;
    rows.add_interleaved(choose.byte(), 0, lengths, choose.below(total + 1), total);
  }
  for (int64_t runs = choose.below(5); runs; --runs) {
    const int64_t source = choose.below(lengths.size()), start = choose.below(lengths[source] + 1);
    rows.add(source, start, choose.below(lengths[source] - start + 1));
  }
  if (choose.flag()) rows.shuffle(choose.byte(), choose.below(rows.count + 1));
  if (choose.below(4) == 0) rows.keep(choose.below(8), choose.below(40));
  return rows;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  Choices choose(input, size);
  const Layout layout = any_layout(choose, 3);
  Arrays arrays(choose);
  std::vector<int64_t> lengths(1 + choose.below(3));
  std::vector<const ArrowArray*> sources;
  for (int64_t& length : lengths) sources.push_back(arrays.make(layout, length = choose.below(12)));
  Rows rows = any_rows(choose, lengths);
  if (choose.rarely()) {
    rows.add(choose.below(4), choose.below(20), choose.below(20));
    arrays.spoilt = true;
  }
  try {
    Gather gather(layout, sources, rows);
    const auto block = fuzz::exact<uint8_t>(gather.size());
    gather.write(block.get());
    const BlockReader reader(block.get(), gather.size());
    CHECK(reader.root->length == rows.count);
    if (arrays.spoilt) return 0;
    int64_t at = 0;
    rows.each_row([&](uint32_t source, int64_t row) {
      CHECK(items_of(layout, reader.root, at++, 1) == items_of(layout, sources[source], row, 1));
    });
  } catch (const std::logic_error&) {
    CHECK(arrays.spoilt);
  } catch (const std::overflow_error&) {  // too many items for the offsets' type
    CHECK(arrays.spoilt);
  }
  return 0;
}
