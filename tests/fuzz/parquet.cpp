// Input: the numbers of row groups and of columns to expect, then a footer.
#include "check.h"
#include "parquet/parquet_sizes.h"

using namespace ringfeed::parquet;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 2) return 0;
  const size_t groups = input[0] % 16, columns = input[1] % 16;
  size -= 2;
  const auto footer = fuzz::exact_copy(input + 2, size);
  const auto facts = fuzz::exact<int64_t>(groups * columns * kFacts);
  std::fill_n(facts.get(), groups * columns * kFacts, -1);
  if (!read_footer(footer.get(), size, facts.get(), groups, columns)) return 0;
  std::vector<SelectedLeaf> leaves;
  for (int64_t column = 0; column < int64_t(columns); ++column) {
    leaves.push_back({column, column % 2 ? -1 : INT32_MAX, INT32_MAX, column & 2, column & 4});
  }
  const auto chunks = fuzz::exact<StoredChunk>(columns);
  for (size_t at = 0; at < groups * columns; at += columns) {
    measure(facts.get() + at * kFacts, columns, leaves, chunks.get());
  }
  return 0;
}
