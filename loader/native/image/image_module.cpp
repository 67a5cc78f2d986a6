#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "image/cropper.h"

namespace nb = nanobind;
using namespace ringfeed::image;

namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;
using Pair = std::pair<int64_t, int64_t>;
using Bounds = std::pair<double, double>;

Size size_of(Pair shape) { return {shape.second, shape.first}; }

Size checked_size(Pair shape) {
  const Size size = size_of(shape);
  if (size.width < 1 || size.height < 1 || size.width > kMaxPixels / size.height) {
    throw std::invalid_argument("the image has no pixels, or too many");
  }
  return size;
}

Cropping checked(Cropping cropping) {
  cropping.check();
  return cropping;
}

Cropping random_cropping(Pair shape, bool flip, Bounds scale, Bounds ratio) {
  return checked(
      {size_of(shape), flip, Range{scale.first, scale.second}, {ratio.first, ratio.second}, {}, 0});
}

Cropping centre_cropping(Pair shape, bool flip, Pair resized, int64_t shorter) {
  return checked({size_of(shape), flip, std::nullopt, {1, 1}, size_of(resized), shorter});
}

// One batch's output, and how its rows are cropped. It serves one thread at a time.
class Batch {
 public:
  Batch(const Cropping& cropping, uint64_t seed, Flat<uint8_t> out,
        std::optional<Flat<const uint8_t>> levels, bool portable)
      : cropping_(cropping),
        seed_(seed),
        out_(out),
        levels_(levels),
        item_size_(levels ? levels->size() / kLevels : 1),
        image_size_(3 * cropping.out.width * cropping.out.height * item_size_),
        cropper_(std::make_unique<Cropper>(portable ? Isa::kPortable : best_isa())) {
    if (levels && (levels->size() % kLevels || item_size_ < 2)) {
      throw std::invalid_argument("the levels have the wrong size");
    }
    if (out.size() % image_size_) throw std::invalid_argument("the output has the wrong size");
  }

  std::vector<int64_t> decode(Flat<const int64_t> offsets, Flat<const uint8_t> data) {
    if (offsets.size() != rows() + 1) throw std::invalid_argument("the offsets are not the rows'");
    nb::gil_scoped_release released;
    std::vector<int64_t> declined;
    for (size_t row = 0; row < rows(); ++row) {
      const int64_t start = offsets(row), stop = offsets(row + 1);
      if (start < 0 || stop < start || stop > int64_t(data.size())) {
        throw std::invalid_argument("the offsets point outside the data");
      }
      auto choose = [&](Size size) { return cropping_.choose(size, seed_, row); };
      if (!cropper_->from_jpeg({data.data() + start, size_t(stop - start)}, choose, target(row))) {
        declined.push_back(row);
      }
    }
    return declined;
  }

  std::tuple<int64_t, int64_t, int64_t, int64_t> box(size_t row, Pair shape) const {
    const Crop crop = cropping_.choose(checked_size(shape), seed_, row);
    return {crop.x.source.start, crop.y.source.start, crop.x.source.stop, crop.y.source.stop};
  }

  void resize(size_t row, Pair shape, Pixels pixels) {
    Crop crop = cropping_.choose(checked_size(shape), seed_, row);
    const int64_t width = crop.x.source.length(), height = crop.y.source.length();
    if (int64_t(pixels.shape(0)) != height || int64_t(pixels.shape(1)) != width) {
      throw std::invalid_argument("the pixels are not those of the row's box");
    }
    crop.x.source = {0, width};
    crop.y.source = {0, height};
    nb::gil_scoped_release released;
    cropper_->from_pixels(pixels.data(), width, crop, target(row));
  }

 private:
  static constexpr size_t kLevels = 3 * 256;

  size_t rows() const { return out_.size() / image_size_; }

  Target target(size_t row) const {
    if (row >= rows()) throw std::out_of_range("no such row");
    return {out_.data() + row * image_size_, item_size_, levels_ ? levels_->data() : nullptr};
  }

  Cropping cropping_;
  uint64_t seed_;
  Flat<uint8_t> out_;
  std::optional<Flat<const uint8_t>> levels_;
  int64_t item_size_, image_size_;
  std::unique_ptr<Cropper> cropper_;
};

}  // namespace

NB_MODULE(_image, m) {
  using nb::literals::operator""_a;
  m.attr("MAX_PIXELS") = kMaxPixels;
  m.attr("LONGEST_SIDE") = Cropping::kLongestSide;
  nb::class_<Cropping>(m, "Cropping")
      .def_static("random", random_cropping, "shape"_a, "flip"_a, "scale"_a, "ratio"_a)
      .def_static("centre", centre_cropping, "shape"_a, "flip"_a, "resized"_a = Pair{},
                  "shorter"_a = 0);
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<const Cropping&, uint64_t, Flat<uint8_t>, std::optional<Flat<const uint8_t>>,
                    bool>(),
           "cropping"_a, "seed"_a, "out"_a.noconvert(), "levels"_a.none(), "portable"_a = false)
      .def("decode", &Batch::decode, "offsets"_a, "data"_a)
      .def("box", &Batch::box, "row"_a, "shape"_a)
      .def("resize", &Batch::resize, "row"_a, "shape"_a, "pixels"_a);
}
