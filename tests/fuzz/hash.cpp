// Hashing columns whose offsets and sizes may be wrong.
#include "check.h"
#include "choices.h"
#include "hash/murmur.h"

using namespace ringfeed::hash;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  fuzz::Choices choose(input, size);
  const size_t rows = choose.below(200), text_size = choose.below(300);
  const auto kind = static_cast<Kind>(choose.below(4));
  std::vector<int64_t> offsets(rows + choose.flag());
  for (size_t i = 1; i < offsets.size(); ++i) offsets[i] = offsets[i - 1] + choose.below(4);
  choose.spoil(offsets);
  const size_t nulls_size = choose.flag() ? rows : choose.below(2);
  const size_t values_size = offsets.size() * (kind == Kind::kText ? 4 : 8);
  const auto* values = reinterpret_cast<const uint8_t*>(offsets.data());
  const uint8_t *text = choose.bytes(text_size), *nulls = choose.bytes(nulls_size);
  const int64_t buckets = choose.below(1000);
  const auto out = fuzz::exact<int64_t>(rows);
  try {
    const Column column{kind, values, values_size, text, text_size, nulls, nulls_size};
    Hasher(0, buckets).fill({column}, rows, out.get());
    for (size_t row = 0; row < rows; ++row) CHECK(out[row] >= 0 && out[row] < buckets);
  } catch (const std::invalid_argument&) {  // it was refused
  }
  return 0;
}
