// Frames, surveys and decodes any bytes. The first four choose the dialect, width and types.
#include "check.h"
#include "csv/csv_loose.h"
#include "csv/csv_survey.h"

using namespace ringfeed::csv;

namespace {

// An exact-size copy, so that the sanitizer sees a read past either end.
struct Copy {
  explicit Copy(Text from) : memory(new char[from.size()]), text(memory.get(), from.size()) {
    std::copy(from.begin(), from.end(), memory.get());
  }
  std::unique_ptr<char[]> memory;
  Text text;
};

std::vector<uint32_t> seen_in(const Plan& plan, Text data) {
  std::vector<Tally> tallies(plan.columns.size());
  std::vector<Tally*> pointers;
  for (Tally& tally : tallies) pointers.push_back(&tally);
  std::vector<uint32_t> seen{static_cast<uint32_t>(survey(plan, data, pointers))};
  for (const Tally& tally : tallies) seen.push_back(tally.seen);
  return seen;
}

// Where frames end changes nothing in what they are tidied to.
void check_loose(Text data, const LooseDialect& dialect, const Mending& mending, size_t target) {
  size_t at = 0;
  std::string parts;
  for (Found found{1, Stop::kNone}; found.end && found.stop == Stop::kNone; at += found.end) {
    found = cut(data.substr(at), target, true, kMaxFrameBytes, dialect);
    parts += tidy(Copy(data.substr(at, found.end)).text, dialect, mending);
  }
  CHECK(parts == tidy(data.substr(0, at), dialect, mending));
  CHECK(cut(parts, SIZE_MAX, true, kMaxFrameBytes, Dialect()).end == parts.size());
  CHECK(starts(parts, Dialect()).size() <= starts(data.substr(0, at), dialect).size());
  tidy(data, dialect, mending);
}

size_t count_rows(Plan plan, Text data) {
  const Batch batch = Decoder::decode(plan, data, true);
  for (size_t i = 0; i < plan.columns.size(); ++i) {
    if (plan.columns[i].kind != Kind::kString) continue;
    const auto* offsets = reinterpret_cast<const int32_t*>(batch.columns[i].values);
    CHECK(std::is_sorted(offsets, offsets + batch.rows + 1));
    CHECK(ringfeed::utf8::is_valid(batch.columns[i].text.get(), offsets[batch.rows]));
  }
  const std::vector<uint32_t> seen = seen_in(plan, data);
  plan.vectors = false;
  const Batch portable = Decoder::decode(plan, data, true);
  CHECK(portable.rows == batch.rows && portable.faults.size() == batch.faults.size());
  for (size_t i = 0; i < plan.columns.size(); ++i) {
    const Kind kind = plan.columns[i].kind;
    size_t width = 0;
    if (kind == Kind::kFloat32) width = 4;
    if (kind == Kind::kInt64 || kind == Kind::kFloat64) width = 8;
    CHECK(!std::memcmp(batch.columns[i].values, portable.columns[i].values, width * batch.rows));
  }
  CHECK(seen == seen_in(plan, data));
  return batch.rows;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 4) return 0;
  const uint8_t flags = input[0];
  Plan plan;
  plan.dialect = {flags & 1 ? '\t' : ',', flags & 2 ? kNoQuote : '"', (flags & 4) != 0,
                  (input[1] & 32) != 0};
  plan.refuses_empty_rows = (input[1] & 16) != 0;
  plan.spelling = {flags & 8 ? ',' : '.', {flags & 16 ? "-1" : "NA"}};
  if (flags & 32) plan.text_nulls = plan.spelling.null_values;
  if (input[1] & 8) plan.spelling.thousands = flags & 8 ? "." : ",";
  plan.width = 1 + input[1] % 8;
  for (size_t cell = 0; cell < plan.width; ++cell) {
    plan.columns.push_back({cell, static_cast<Kind>((input[2] + cell) % 15), (flags & 64) != 0});
  }
  const Copy all({reinterpret_cast<const char*>(input) + 4, size - 4});
  const size_t limit = flags & 128 ? 100 : kMaxFrameBytes;

  size_t at = 0, rows = 0;
  for (Found found{1, Stop::kNone}; found.end && found.stop == Stop::kNone; at += found.end) {
    found = cut(all.text.substr(at), 1 + 4 * input[3], true, limit, plan.dialect);
    rows += count_rows(plan, Copy(all.text.substr(at, found.end)).text);
  }
  // Where frames end changes neither how far the records are whole nor the rows.
  CHECK(at == cut(all.text, SIZE_MAX, true, limit, plan.dialect).end);
  CHECK(rows == count_rows(plan, Copy(all.text.substr(0, at)).text));
  count_rows(plan, all.text);
  CHECK(rows_end(all.text, {&plan.dialect.delimiter, 1}) <= all.text.size());
  CHECK(starts(all.text, plan.dialect).size() >= rows);

  const char* const delimiters[] = {",", "\t", "::", ""};
  const LooseDialect loose{delimiters[input[1] >> 6], plan.dialect.quote, plan.dialect.stray_quotes,
                           input[1] & 16 ? '\\' : kNoEscape, (input[1] & 32) != 0};
  const Mending mending{plan.width, (flags & 8) != 0, (flags & 16) != 0, (flags & 32) != 0};
  check_loose(all.text, loose, mending, 1 + input[3]);
  return 0;
}
