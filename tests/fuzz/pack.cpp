// Placing whole documents in rows, and writing those rows, with sizes and places that may be wrong.
#include "check.h"
#include "choices.h"
#include "pack/best_fit.h"
#include "pack/packed_rows.h"

using namespace ringfeed::pack;
using fuzz::Choices;

namespace {

void check_places(const Numbers& sizes, const Numbers& places, const Numbers& used,
                  int64_t length) {
  std::vector<bool> taken(used.size() * length);
  for (size_t i = 0; i < sizes.size(); ++i) {
    CHECK(places[i] % length + sizes[i] <= used.at(places[i] / length));
    for (int64_t at = places[i]; at < places[i] + sizes[i]; ++at) {
      CHECK(!taken.at(at));
      taken[at] = true;
    }
  }
  for (const int64_t count : used) CHECK(0 < count && count <= length);
}

void write(Choices& choose, Numbers sizes, Numbers places, Numbers used, int64_t length) {
  const int64_t count = sizes.size(), slots = used.size() * length;
  Numbers offsets = choose.offsets(count, 0, 9);
  const int64_t values_size = offsets.back() * 2;
  for (Numbers* numbers : {&sizes, &places, &used, &offsets}) choose.spoil(*numbers);
  const PackedRows rows(places.data(), sizes.data(), count, used.data(), used.size(), length);
  const auto narrow = fuzz::exact<uint8_t>(slots * 2), wide = fuzz::exact<uint8_t>(slots * 8);
  rows.write_values<uint16_t>(offsets.data(), offsets.data() + 1, choose.bytes(values_size),
                              values_size, 1, 0, narrow.get(), slots * 2);
  rows.write_positions(wide.get(), slots * 8);
  rows.write_mask(wide.get(), slots * 8);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  Choices choose(input, size);
  const int64_t length = 1 + choose.below(300), longest = 1 + choose.below(length);
  Numbers sizes(choose.below(120)), places(sizes.size());
  for (int64_t& one : sizes) one = 1 + choose.below(longest);
  choose.spoil(sizes);
  try {
    const size_t rows = place(sizes.data(), sizes.size(), length, 0, places.data()).size();
    const Numbers used = place(sizes.data(), sizes.size(), length, choose.byte(), places.data());
    CHECK(used.size() == rows);
    check_places(sizes, places, used, length);
    write(choose, sizes, places, used, length);
  } catch (const std::invalid_argument&) {  // a wrong number was refused
  }
  return 0;
}
