// Input: flags, a target, a limit, then an archive. Unless flag 1 is set, headers get true
// checksums here, so that mutations reach their fields. Frames must not depend on read sizes.
#include "check.h"
#include "tar/tar_columns.h"

using namespace ringfeed::tar;

namespace {

Text text(const uint8_t* data, size_t size) { return {reinterpret_cast<const char*>(data), size}; }

void mend_checksums(uint8_t* data, size_t size) {
  for (uint8_t* block = data; size >= kBlock; block += kBlock, size -= kBlock) {
    if (block[257] != 'u') continue;
    std::memset(block + 148, ' ', 8);
    unsigned sum = 0;
    for (size_t i = 0; i < kBlock; ++i) sum += block[i];
    std::snprintf(reinterpret_cast<char*>(block) + 148, 7, "%06o", sum);
  }
}

// The frame's samples, with those that are left out.
size_t decode(const uint8_t* data, size_t size, Keys& keys, bool stem) {
  const auto frame = fuzz::exact_copy(data, size);
  CHECK(keys.add(text(frame.get(), size)).offset < static_cast<int64_t>(size));
  const Columns columns(text(frame.get(), size), stem);
  CHECK(starts(text(frame.get(), size), stem).size() == columns.rows + columns.faults.size());
  auto sizes = columns.sizes();
  sizes["absent"];
  for (const auto& [name, bytes] : sizes) {
    const auto validity = fuzz::exact<uint8_t>((columns.rows + 7) / 8);
    const auto offsets = fuzz::exact<int64_t>(columns.rows + 1);
    const auto values = fuzz::exact<uint8_t>(bytes);
    const size_t nulls = columns.fill(name, validity.get(), offsets.get(), values.get(), bytes);
    CHECK(nulls <= columns.rows && offsets[columns.rows] == static_cast<int64_t>(bytes));
    CHECK(name != kKeyColumn || (!nulls && ringfeed::utf8::is_valid(values.get(), bytes)));
  }
  return columns.rows + columns.faults.size();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 3) return 0;
  const Rules rules{input[2] ? input[2] * uint64_t{8} : UINT64_MAX, bool(input[0] & 2),
                    bool(input[1] & 1)};
  const size_t target = 1 + input[1] * 32, step = 200 + (input[0] >> 2) * 52;
  size -= 3;
  const auto archive = fuzz::exact_copy(input + 3, size);
  uint8_t* const data = archive.get();
  if (!(input[0] & 1)) mend_checksums(data, size);

  const Cut whole = cut(text(data, size), SIZE_MAX, true, rules);
  CHECK(whole.stop == Stop::kFine ? whole.end == size : whole.end <= size);
  Keys keys({"jpg", "cls"}, rules.stem), again({}, rules.stem);
  const size_t samples = decode(data, whole.end, keys, rules.stem);

  size_t start = 0, found = 0;
  for (size_t read = 0; start < size;) {
    const auto held = fuzz::exact_copy(data + start, read - start);
    const Cut part = cut(text(held.get(), read - start), target, read == size, rules);
    if (part.end < target && part.stop == Stop::kFine && read < size) {
      read = std::min(size, read + step);
      continue;
    }
    found += decode(held.get(), part.end, again, rules.stem);
    start += part.end;
    if (part.stop != Stop::kFine) {
      CHECK(whole.stop != Stop::kFine);
      break;
    }
    CHECK(part.end);
  }
  CHECK(start == whole.end && found == samples);

  try {
    const Columns unframed(text(data, size));
  } catch (const std::invalid_argument&) {
    CHECK(whole.stop != Stop::kFine);
  }
  return 0;
}
