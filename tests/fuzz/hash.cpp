// Hashing columns whose offsets may be wrong. Short strings side by side must hash as each alone.
#include "check.h"
#include "choices.h"
#include "hash/buckets.h"

using namespace ringfeed::hash;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  fuzz::Choices choose(input, size);
  const size_t rows = choose.below(300), first = choose.below(10);
  const char code = "uUlCnf"[choose.below(6)];
  std::vector<int64_t> offsets = choose.offsets(first + rows, 0, choose.below(50));
  const bool is_spoilt = choose.spoil(offsets, 1);  // the last is the text's size
  const uint8_t* const values = choose.integers(offsets, code == 'u' ? 4 : 8);
  const uint8_t* const validity = choose.flag() ? choose.bits(first + rows) : nullptr;
  const uint8_t* const text = choose.bytes(offsets.back());
  const uint64_t buckets = uint64_t(choose.below(1000)) << choose.below(26);
  const auto out = fuzz::exact<int64_t>(rows);
  try {
    Hasher(7, buckets).fill({{code, validity, values, text, first}}, rows, out.get());
  } catch (const std::invalid_argument&) {
    CHECK(is_spoilt || !buckets || code == 'f');
    return 0;
  }
  for (size_t row = 0, at = first; row < rows; ++row, ++at) {
    CHECK(uint64_t(out[row]) < buckets);
    if (is_spoilt || (code != 'u' && code != 'U')) continue;
    const bool is_valid = !validity || validity[at / 8] >> at % 8 & 1;
    const size_t length = is_valid ? offsets[at + 1] - offsets[at] : 0;
    CHECK(uint64_t(out[row]) == murmur3(text + offsets[at], length, 7) % buckets);
  }
  return 0;
}
