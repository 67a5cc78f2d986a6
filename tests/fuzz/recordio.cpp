// Input: flags, a limit, four choices of column, then a file, or payloads behind one-byte sizes.
#include "check.h"
#include "recordio/sagemaker.h"

using namespace ringfeed;
using namespace ringfeed::sagemaker;

namespace {

constexpr size_t kSettings = 6;

void check_offsets(const Buffer& offsets, size_t count, size_t total, int64_t step) {
  CHECK(offsets.size() == 8 * (count + 1));
  int64_t last = 0;
  for (size_t i = 1; i <= count; ++i) {
    const auto offset = load<int64_t>(offsets.data() + 8 * i);
    CHECK(step < 0 ? offset >= last : offset == last + step);
    last = offset;
  }
  CHECK(size_t(last) == total);
}

// Every row is either whole in all columns, or a fault.
void check_table(const Table& table, size_t rows) {
  CHECK(table.rows + table.faults.size() == rows);
  for (const Fault& fault : table.faults) CHECK(fault.column < int64_t(table.columns.size()));
  for (const Column& column : table.columns) {
    CHECK(column.valid.size() == table.rows);
    check_offsets(column.offsets, table.rows, column.length(), column.count);
    if (column.is_bytes()) check_offsets(column.values, column.length(), column.bytes.size(), -1);
  }
}

void check_records(Span frame, Dialect dialect, size_t rows, const uint8_t* choices) {
  const auto ends = divide(frame, dialect, choices[0] & 1, 1 + choices[1]);
  CHECK(std::is_sorted(ends.begin(), ends.end()) && ends.back() == frame.size());
  std::vector<Route> routes;
  size_t entries = 0;
  for (const auto& [name, saw] : survey(frame, dialect)) {
    if (++entries > 6) break;
    const uint8_t choice = choices[entries % 4];
    const Kind kinds[] = {kFloat32, kFloat64, kInt32, kInt64, kBytes, kText};
    const bool bytes = name.first > kLabel || saw >> kBytes & 1;
    const Kind inferred = bytes ? kBytes : kFloat64;
    const Kind kind = choice & 7 ? kinds[(choice & 7) % 6] : inferred;
    routes.push_back({name, choice & 8 ? kStored : kDense, kind, (choice >> 6) - 1});
    if (choice & 16) routes.push_back({name, kKeys, kInt64, -1});
    if (choice & 16) routes.push_back({name, kShape, kInt64, -1});
    if (choice & 32) routes.push_back({name, kContentType, kText, 1});
  }
  check_table(Decoder(routes, 1 << 12).decode(frame, dialect), rows);
}

std::vector<uint8_t> framed(Span rest) {
  std::vector<uint8_t> file;
  while (!rest.empty()) {
    const uint8_t asked = *rest.begin++;
    const Span payload = protobuf::take_bytes(rest, std::min<size_t>(asked, rest.size()));
    file.insert(file.end(), {0x0A, 0x23, 0xD7, 0xCE, uint8_t(payload.size()), 0, 0, 0});
    file.insert(file.end(), payload.begin, payload.end);
    file.resize((file.size() + 3) / 4 * 4);
  }
  return file;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < kSettings) return 0;
  const Span body{data + kSettings, data + size};
  const auto bytes = data[0] & 1 ? framed(body) : std::vector<uint8_t>(body.begin, body.end);
  const auto file = fuzz::exact_copy(bytes.data(), bytes.size());
  const Span all{file.get(), file.get() + bytes.size()};
  const auto dialect = static_cast<Dialect>((data[0] >> 1 & 3) % 3);
  const size_t group = data[0] & 8 ? 3 : 1;
  const uint64_t limit = data[1] ? data[1] : UINT64_MAX;

  // One row at a time must end where all at once does.
  const size_t end = cut(all, SIZE_MAX, limit, group).end;
  size_t at = 0, rows = 0;
  while (const size_t step = cut({all.begin + at, all.end}, 1, limit, group).end) {
    at += step;
    ++rows;
  }
  CHECK(at == end && end <= all.size());
  decode_bytes(all, dialect, {false, true});  // bytes that `cut` refuses must be harmless too

  const auto accepted = fuzz::exact_copy(all.begin, end);
  const Span frame{accepted.get(), accepted.get() + end};
  check_table(decode_bytes(frame, dialect, std::vector<bool>(group, data[0] & 16)), rows);
  check_table(decode_mxnet(frame, dialect, data[2] % 4 - 1, data[0] & 32), rows * group);
  check_records(frame, dialect, rows * group, data + 2);
  return 0;
}
