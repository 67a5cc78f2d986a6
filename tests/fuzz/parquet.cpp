// Input: the numbers of row groups and of columns to expect, then a footer.
#include "parquet/parquet.h"

#include "check.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 2) return 0;
  const size_t groups = input[0] % 16, columns = input[1] % 16;
  size -= 2;
  const auto footer = fuzz::exact_copy(input + 2, size);
  const auto facts = fuzz::exact<int64_t>(groups * columns * ringfeed::parquet::kFacts);
  ringfeed::parquet::read_footer(footer.get(), size, facts.get(), groups, columns);
  return 0;
}
