// The JPEG decoder, on a crop that the first bytes choose.
#include <vector>

#include "check.h"
#include "image/cropper.h"

using namespace ringfeed::image;

namespace {

using Pixels = std::vector<uint8_t>;

// A region's RGB rows, or none if the file is declined.
Pixels decode(jpeg::Decoder& decoder, const jpeg::Header& header, Region region) {
  if (!decoder.decode(header, region)) return {};
  Pixels pixels;
  const size_t size = 3 * region.x.length();
  const auto line = fuzz::exact<uint8_t>(size + kSlack);
  for (int64_t y = region.y.start; y < region.y.stop; ++y) {
    decoder.write_row(y, line.get());
    pixels.insert(pixels.end(), line.get(), line.get() + size);
  }
  return pixels;
}

Span part_of(int64_t length, uint8_t where, uint8_t share) {
  const int64_t start = length * where / 256;
  return {start, start + 1 + (length - start) * share / 256};
}

void check_region(const jpeg::Header& header, Region region) {
  // This one keeps its tables and memory from earlier inputs, which must make no difference.
  static jpeg::Decoder used(best_isa());
  const Pixels part = decode(used, header, region);
  CHECK(part == decode(*std::make_unique<jpeg::Decoder>(Isa::kPortable), header, region));

  const Size size = header.size;
  const Pixels whole = decode(*std::make_unique<jpeg::Decoder>(best_isa()), header,
                              {{0, size.width}, {0, size.height}});
  if (whole.empty()) return;
  CHECK(!part.empty());
  const size_t row_size = 3 * region.x.length();
  for (int64_t y = region.y.start; y < region.y.stop; ++y) {
    const uint8_t* expected = &whole[3 * (y * size.width + region.x.start)];
    CHECK(!std::memcmp(&part[(y - region.y.start) * row_size], expected, row_size));
  }
}

void check_crop(Bytes file, const uint8_t* setting) {
  const int64_t width = 1 + setting[4] % 16, height = 1 + setting[4] / 16;
  auto choose = [&](Size size) {
    const Axis x{part_of(size.width, setting[0], setting[1]), width, {0, width}};
    const Axis y{part_of(size.height, setting[2], setting[3]), height, {0, height}};
    return Crop{x, y, setting[4] % 3 == 0, Interpolation(setting[0] % 3)};
  };
  const auto out = fuzz::exact<uint8_t>(3 * width * height);
  std::make_unique<Cropper>(best_isa())->from_jpeg(file, true, choose, {out.get()});
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 5) return 0;
  const auto copy = fuzz::exact_copy(input + 5, size - 5);
  const Bytes file{copy.get(), size - 5};
  jpeg::Header header;
  if (!header.read(file)) return 0;
  const Region region{part_of(header.size.width, input[0], input[1]),
                      part_of(header.size.height, input[2], input[3])};
  if (input[4] % 4) {
    check_region(header, region);
  } else {
    check_crop(file, input);
  }
  return 0;
}
