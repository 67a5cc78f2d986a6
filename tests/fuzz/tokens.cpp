// Widening windows of ids, whose starts and places may be wrong.
#include "tokens/tokens.h"

#include <numeric>

#include "check.h"
#include "choices.h"

using namespace ringfeed::tokens;
using fuzz::Choices;

namespace {

template <class Id>
void check_widen(Choices& choose) {
  const int64_t rows = choose.below(9), length = choose.below(40), size = choose.below(600);
  const int64_t skipped = choose.below(4);
  const uint8_t* ids = choose.bytes(skipped + size) + skipped;
  std::vector<int64_t> starts(rows), places(rows);
  for (int64_t& start : starts) start = choose.below(1 + size / sizeof(Id));
  std::iota(places.rbegin(), places.rend(), 0);
  const bool is_spoilt = choose.spoil(places) | choose.spoil(starts);
  const auto out = fuzz::exact<int64_t>(rows * length);
  widen<Id>(ids, size, {starts.data(), places.data(), rows, length}, out.get(), rows);
  for (int64_t at = 0; !is_spoilt && at < rows * length; ++at) {
    CHECK(out[at] == id_at<Id>(ids, starts[rows - 1 - at / length] + at % length));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  Choices choose(input, size);
  try {
    if (choose.flag()) {
      check_widen<uint16_t>(choose);
    } else {
      check_widen<int32_t>(choose);
    }
  } catch (const std::invalid_argument&) {  // a window out of bounds was refused
  }
  return 0;
}
