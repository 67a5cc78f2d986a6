// Input: flags, four bytes that choose the columns' types, then records. Unless flag 1 is set,
// a record is a u16 length and a payload, and gets true CRCs here, so mutations reach the decoder.
#include "check.h"
#include "tfrecord/example_export.h"
#include "tfrecord/example_survey.h"

using namespace ringfeed;
using ringfeed::ArrowArray;
using namespace ringfeed::example;

namespace {

constexpr size_t kSettings = 5;

void put(std::vector<uint8_t>& file, const void* data, size_t size) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  const uint32_t crc = crc32c::portable(bytes, size);
  const uint32_t masked = (crc >> 15 | crc << 17) + 0xA282EAD8;
  file.resize(file.size() + size + 4);
  std::memcpy(&file.back() - 3 - size, bytes, size);
  std::memcpy(&file.back() - 3, &masked, 4);
}

std::vector<uint8_t> framed(Span rest) {
  std::vector<uint8_t> file;
  while (rest.size() >= 2) {
    const uint64_t size = std::min<size_t>(load<uint16_t>(rest.begin), rest.size() - 2);
    put(file, &size, 8);
    put(file, rest.begin + 2, size);
    rest.begin += 2 + size;
  }
  return file;
}

// A choice of 0 gives the type that would be inferred.
Plan make_plan(const Survey& found, const uint8_t* choices, bool sequences) {
  static const std::vector<int64_t> kLevels[] = {{kList},      {},
                                                 {1},          {2},
                                                 {kLargeList}, {kList, 2},
                                                 {2, 2},       {kList, kList},
                                                 {2, kList},   {kLargeList, kLargeList},
                                                 {kList, 1},   {kList, kList, 2},
                                                 {3, 1, 2},    {1, kLargeList, 1}};
  Plan plan;
  if (sequences) plan.feature_lists.emplace();
  for (size_t key = 0; key < found.keys.size() && key < 40; ++key) {
    const uint8_t choice = choices[key % 4], shape = choice & 15;
    if (shape == 15) continue;
    const bool steps = found.keys[key].part == kFeatureLists;
    auto& routes = steps ? *plan.feature_lists : plan.context;
    if (shape != 14 || plan.columns.empty()) {  // or else two keys share a column
      int kind = kInt64;
      while (kind && found.first[key][kind] < 0) --kind;
      plan.columns.emplace_back(Kind(kind ^ choice >> 6), choice & 16, choice & 32,
                                kLevels[(steps ? shape + 7 : shape) % 14]);
    } else if (!steps) {
      continue;
    }
    routes[std::string(found.keys[key].name.text())] = plan.columns.size() - 1;
  }
  return plan;
}

// The batch's buffers share one allocation, where the sanitizer can't see one overrun another.
size_t last_offset(const Node& node) {
  CHECK((node.length + 1) * (node.large ? 8 : 4) <= node.sizes[1]);
  int64_t last = 0;
  for (size_t i = 0; i <= node.length; ++i) {
    const uint8_t* at = node.buffers[1];
    const int64_t offset = node.large ? load<int64_t>(at + 8 * i) : load<int32_t>(at + 4 * i);
    CHECK(i ? offset >= last : offset == 0);
    last = offset;
  }
  return last;
}

void check_column(const Column& column, const Node* node, size_t length) {
  for (size_t depth = 0;; ++depth, ++node) {
    CHECK(node->length == length && length <= node->capacity);
    size_t nulls = 0;
    for (size_t i = 0; node->buffers[0] && i < length; ++i) {
      const bool valid = node->buffers[0][i / 8] >> i % 8 & 1;
      if (!valid) ++nulls;
    }
    CHECK(!node->buffer_count || nulls == node->nulls);
    if (depth == column.levels.size()) break;
    length = column.levels[depth] > 0 ? length * column.levels[depth] : last_offset(*node);
  }
  if (column.kind != kBytes) return;
  const size_t size = last_offset(*node);
  CHECK(size <= node->sizes[2]);
  CHECK(!column.text || utf8::is_valid(node->buffers[2], size));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < kSettings) return 0;
  const bool raw = input[0] & 1, sequences = input[0] & 2;
  const Span rest{input + kSettings, input + size};
  CHECK(crc32c::compute(input, size) == crc32c::portable(input, size));
  const auto file = raw ? std::vector<uint8_t>(rest.begin, rest.end) : framed(rest);
  const auto whole = fuzz::exact_copy(file.data(), file.size());
  const Span all{whole.get(), whole.get() + file.size()};
  CHECK(tfrecord::cut(all, input[1], input[2]).end <= file.size());
  const size_t end = tfrecord::cut(all, SIZE_MAX, UINT64_MAX).end;
  CHECK(raw ? end <= file.size() : end == file.size());
  try {
    tfrecord::count_records(all);
  } catch (const std::invalid_argument&) {
    CHECK(end < file.size());
  }

  const auto data = fuzz::exact_copy(whole.get(), end);
  const Span frame{data.get(), data.get() + end};
  const size_t records = tfrecord::count_records(frame), bytes = end - 16 * records;
  const auto offsets = fuzz::exact<int64_t>(records + 1);
  const auto values = fuzz::exact<uint8_t>(bytes);
  const auto [rows, damaged] =
      tfrecord::copy_payloads(frame, offsets.get(), records + 1, values.get(), bytes);
  CHECK(rows + damaged.size() == records && (raw || damaged.empty()));

  const Plan plan = make_plan(survey(frame, sequences), input + 1, sequences);
  const Scan scan(plan, frame);
  CHECK(scan.rows() + scan.faults.size() == records);
  for (const auto& key : scan.unknown()) CHECK(protobuf::is_utf8(key.name));
  Batch batch(plan, scan);
  for (size_t i = 0; i < plan.columns.size(); ++i) {
    check_column(plan.columns[i], &batch.nodes[batch.starts[i]], batch.rows);
  }
  ArrowArray array = Export::of(std::move(batch));
  array.release(&array);
  return 0;
}
