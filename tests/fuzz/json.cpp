// Input: lines. The survey's own plan must take every line that the survey took, and a plan of
// every kind must give well-formed arrays, the same with and without vector instructions.
#include "check.h"
#include "json/json_decode.h"
#include "json/json_documents.h"
#include "json/json_survey.h"

using ringfeed::ArrowArray;
using namespace ringfeed::json;
using ringfeed::utf8::Simd;

namespace {

Kind kind_of(uint32_t seen) {
  switch (seen & ~(kNotInt64 | kNotUint64 | kNotDouble | kDisjoint)) {
    case 0:
      return Kind::kNull;
    case kSeenBool:
      return Kind::kBool;
    case kSeenFloat:
      return Kind::kFloat;
    case kSeenString:
      return Kind::kString;
    case kSeenString | kSeenInteger:
      return Kind::kText;
    case kSeenArray:
      return Kind::kList;
    case kSeenObject:
      return Kind::kStruct;
    case kSeenInteger | kSeenFloat:
      return seen & kNotDouble ? Kind::kJson : Kind::kFloat;
    case kSeenInteger:
      if (!(seen & kNotInt64)) return Kind::kInt;
      return seen & kNotUint64 ? Kind::kJson : Kind::kUint;
    default:
      return Kind::kJson;
  }
}

int add_nodes(std::vector<Node>& nodes, std::string_view name, const Shape& shape) {
  const int id = nodes.size();
  const Kind kind = id ? kind_of(shape.seen) : Kind::kStruct;
  nodes.push_back({kind, 8, false, std::string(name), {}});
  std::vector<int> children;
  if (kind == Kind::kList) children.push_back(add_nodes(nodes, "item", *shape.item));
  if (kind == Kind::kStruct) {
    for (const auto& [key, member] : shape.order) {
      children.push_back(add_nodes(nodes, key, *member));
    }
  }
  nodes[id].children = children;
  return id;
}

const Plan& declared_plan() {
  static const Plan plan({{Kind::kStruct, 0, true, "", {1, 2, 3, 4, 5, 7, 10, 14}},
                          {Kind::kInt, 1, true, "a", {}},
                          {Kind::kFloat, 2, true, "b", {}},
                          {Kind::kString, 0, true, "c", {}},
                          {Kind::kBool, 0, true, "d", {}},
                          {Kind::kList, 0, true, "e", {6}},
                          {Kind::kUint, 2, true, "item", {}},
                          {Kind::kFixedList, 2, true, "f", {8}},
                          {Kind::kStruct, 0, true, "item", {9}},
                          {Kind::kString, 0, true, "a", {}},
                          {Kind::kMap, 0, true, "g", {11}},
                          {Kind::kStruct, 0, true, "entries", {12, 13}},
                          {Kind::kString, 0, true, "key", {}},
                          {Kind::kInt, 4, true, "value", {}},
                          {Kind::kJson, 0, true, "h", {}}},
                         false);
  return plan;
}

// Checks an array's lengths and offsets, and appends all of its bytes to `dump`.
void walk(const Plan& plan, int id, const ArrowArray& array, size_t length, std::string& dump) {
  const Node& node = plan[id];
  CHECK(size_t(array.length) == length && array.null_count <= array.length);
  if (node.kind == Kind::kNull) return;
  const auto take = [&](int buffer, size_t size) {
    dump.append(static_cast<const char*>(array.buffers[buffer]), size);
  };
  if (array.null_count) take(0, (length + 7) / 8);
  if (node.width) take(1, node.kind == Kind::kBool ? (length + 7) / 8 : length * node.width);
  size_t inner = node.kind == Kind::kFixedList ? length * node.size : length;
  if (node.has_offsets()) {
    const auto* offsets = static_cast<const int32_t*>(array.buffers[1]);
    CHECK(offsets[0] == 0 && std::is_sorted(offsets, offsets + length + 1));
    inner = offsets[length];
  }
  if (node.has_bytes()) {
    take(2, inner);
    CHECK(ringfeed::utf8::first_invalid(static_cast<Text>(array.buffers[2]), inner) == inner);
  }
  for (size_t i = 0; i < node.children.size(); ++i) {
    walk(plan, node.children[i], *array.children[i], inner, dump);
  }
}

std::string dump_of(const Plan& plan, Decoder& decoder) {
  ringfeed::Exported exported;
  decoder.export_to(exported.array);
  std::string dump;
  walk(plan, 0, exported.array, decoder.starts.size(), dump);
  return dump;
}

// The lines that a document becomes when it is read `step` bytes at a time, and why they end.
std::string as_lines(Text data, size_t size, const std::vector<std::string>& field, size_t step,
                     Simd widest) {
  Documents documents(field, widest);
  std::string lines;
  for (size_t at = 0; at < size && documents.stop == Stop::kFine; at += step) {
    const size_t count = std::min(step, size - at);
    const auto piece = fuzz::exact_copy(data + at, count);
    lines += view(piece.get(), piece.get() + documents.rewrite(piece.get(), count));
  }
  documents.finish();
  return lines + static_cast<char>(documents.stop);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  const auto copy = fuzz::exact_copy(input, size);
  const Text data = copy.get();
  for (const auto& field : {std::vector<std::string>{}, std::vector<std::string>{"e"}}) {
    CHECK(as_lines(data, size, field, size, Simd::kAvx512) ==
          as_lines(data, size, field, 1 + size % 70, Simd::kPortable));
  }
  Survey survey;
  survey.bare = size % 4 == 0;
  const std::vector<Fault> broken = survey.add(data, size, true);
  std::vector<Node> nodes;
  add_nodes(nodes, "", survey.root);
  const Plan inferred(std::move(nodes), false, survey.bare);
  Decoder natural(inferred, data, size, true);
  dump_of(inferred, natural);
  CHECK(starts(data, size).size() == natural.starts.size() + natural.faults.size());
  for (const Fault& fault : natural.faults) {
    CHECK(fault.line_start <= fault.at && fault.at <= fault.end && fault.end <= size);
    const auto same_line = [&](const Fault& other) { return other.line_index == fault.line_index; };
    CHECK(std::any_of(broken.begin(), broken.end(), same_line));
  }

  Decoder wide(declared_plan(), data, size, true);
  Decoder portable(declared_plan(), data, size, true, Simd::kPortable);
  CHECK(wide.starts == portable.starts);
  CHECK(dump_of(declared_plan(), wide) == dump_of(declared_plan(), portable));
  return 0;
}
