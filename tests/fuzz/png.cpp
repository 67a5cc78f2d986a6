// A PNG's chunks and filters. Its stream stands for the inflated rows, as a library inflates them.
#include "check.h"
#include "image/cropper.h"

using namespace ringfeed::image;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  constexpr int64_t kSide = 5;
  const auto copy = fuzz::exact_copy(input, size);
  const Cropping cropping{{kSide, kSide}, true, Range{0.1, 1}, {0.5, 2}, {}};
  auto choose = [&](Size image) { return cropping.choose(image, size, 0); };
  auto inflate = [](Bytes stream, size_t due) { return stream.first(std::min(stream.size, due)); };
  const auto out = fuzz::exact<uint8_t>(3 * kSide * kSide);
  std::make_unique<Cropper>(best_isa())->from_png({copy.get(), size}, inflate, choose, {out.get()});
  return 0;
}
