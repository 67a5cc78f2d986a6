#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "image/cropper.h"
#include "image/png_filters.h"

namespace nb = nanobind;
using namespace ringfeed::image;

namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Shapes = nb::ndarray<int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using Picture = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;
using Levels = std::optional<Flat<const uint8_t>>;
using Pair = std::pair<int64_t, int64_t>;
using Bounds = std::pair<double, double>;
using Box = std::tuple<int64_t, int64_t, int64_t, int64_t>;

Size size_of(Pair shape) { return {shape.second, shape.first}; }

Size checked_size(Pair shape) {
  if (!is_readable(size_of(shape))) {
    throw std::invalid_argument("the image has no pixels, or too many");
  }
  return size_of(shape);
}

Cropping checked(Cropping cropping, const std::string& interpolation) {
  if (interpolation == "bicubic") {
    cropping.interpolation = Interpolation::kBicubic;
  } else if (interpolation == "nearest") {
    cropping.interpolation = Interpolation::kNearest;
  } else if (interpolation != "bilinear") {
    throw std::invalid_argument("no such interpolation");
  }
  cropping.check();
  return cropping;
}

Cropping random_cropping(Pair shape, bool flip, Bounds scale, Bounds ratio,
                         const std::string& interpolation) {
  return checked(
      {size_of(shape), flip, Range{scale.first, scale.second}, {ratio.first, ratio.second}, {}},
      interpolation);
}

Cropping scaled_cropping(Pair shape, bool flip, Pair resized, bool covers, bool slides,
                         const std::string& interpolation) {
  return checked({size_of(shape), flip, std::nullopt, {1, 1}, size_of(resized), covers, slides},
                 interpolation);
}

Target target_of(Flat<uint8_t> out, const Levels& levels, int64_t channels) {
  if (channels < 1 || channels > 4) throw std::invalid_argument("the channels are out of range");
  if (!levels) return {out.data(), 1, nullptr, channels};
  const int64_t item_size = levels->size() / (256 * channels);
  if (levels->size() % (256 * channels) || item_size < 2) {
    throw std::invalid_argument("the levels have the wrong size");
  }
  return {out.data(), item_size, levels->data(), channels};
}

void look_up(Flat<const uint8_t> pixels, Flat<const uint8_t> levels, int64_t channels,
             Flat<uint8_t> out) {
  const Target target = target_of(out, levels, channels);
  if (pixels.size() % channels || pixels.size() * target.item_size != out.size()) {
    throw std::invalid_argument("the output has the wrong size");
  }
  nb::gil_scoped_release released;
  target.write(pixels.data(), pixels.size() / channels, channels * target.item_size);
}

bool unfilter(nb::bytearray stored, nb::ndarray<uint8_t, nb::ndim<3>, nb::c_contig> out) {
  const size_t rows = out.shape(0), channels = out.shape(2), size = out.shape(1) * channels;
  if (channels != 1 && channels != 3) throw std::invalid_argument("pixels are grey or RGB");
  if (stored.size() != rows * (1 + size)) return false;
  const auto* const data = static_cast<const uint8_t*>(stored.data());
  nb::gil_scoped_release released;
  return (channels == 1 ? png::unfilter<1> : png::unfilter<3>)(data, rows, size, out.data());
}

// One batch's output, and how its rows are cropped. It serves one thread at a time.
class Batch {
 public:
  Batch(const Cropping& cropping, uint64_t seed, Flat<uint8_t> out, Levels levels, bool portable,
        int64_t channels, std::optional<Shapes> leaders)
      : cropping_(cropping),
        seed_(seed),
        out_(out),
        levels_(levels),
        leaders_(leaders),
        first_(target_of(out, levels, channels)),
        image_size_(channels * cropping.out.width * cropping.out.height * first_.item_size),
        cropper_(std::make_unique<Cropper>(portable ? Isa::kPortable : best_isa())) {
    if (channels != 1 && channels != 3) throw std::invalid_argument("pixels are grey or RGB");
    if (out.size() % image_size_) throw std::invalid_argument("the output has the wrong size");
  }

  std::vector<int64_t> decode(Flat<const int64_t> offsets, Flat<const uint8_t> data, bool exif) {
    if (offsets.size() != rows() + 1) throw std::invalid_argument("the offsets are not the rows'");
    nb::gil_scoped_release released;
    std::vector<int64_t> declined;
    for (size_t row = 0; row < rows(); ++row) {
      const int64_t start = offsets(row), stop = offsets(row + 1);
      if (start < 0 || stop < start || stop > int64_t(data.size())) {
        throw std::invalid_argument("the offsets point outside the data");
      }
      const Bytes file{data.data() + start, size_t(stop - start)};
      auto choose = [&](Size size) { return crop(row, size); };
      if (!cropper_->from_jpeg(file, exif, choose, target(row))) declined.push_back(row);
    }
    return declined;
  }

  Box box(size_t row, Pair shape) {
    const Crop chosen = crop(row, checked_size(shape));
    const Span x = chosen.x.source, y = chosen.y.source;
    return {x.start, y.start, x.stop, y.stop};
  }

  std::tuple<Pair, Box, bool> kept(size_t row, Pair shape) {
    const auto [x, y, flip, _] = crop(row, checked_size(shape));
    return {{y.scaled, x.scaled}, {x.kept.start, y.kept.start, x.kept.stop, y.kept.stop}, flip};
  }

  std::pair<std::vector<int64_t>, std::vector<int64_t>> nearest(size_t row, Pair shape) {
    const Crop chosen = crop(row, checked_size(shape));
    auto picked = [](const Axis& axis, bool reverses) {
      Filter filter;
      filter.build(axis, Interpolation::kNearest);
      std::vector<int64_t> places;
      for (int64_t i = 0; i < filter.outputs(); ++i) places.push_back(filter.taps(i).start);
      if (reverses) std::reverse(places.begin(), places.end());
      return places;
    };
    return {picked(chosen.y, false), picked(chosen.x, chosen.flip)};
  }

  void resize(size_t row, Pair shape, Picture picture) {
    Crop chosen = crop(row, checked_size(shape));
    const Size size{chosen.x.source.length(), chosen.y.source.length()};
    const int64_t channels = picture.shape(2);
    if (int64_t(picture.shape(0)) != size.height || int64_t(picture.shape(1)) != size.width) {
      throw std::invalid_argument("the pixels are not those of the row's box");
    }
    const bool is_packed =
        picture.stride(2) == 1 && (picture.stride(1) == channels || size.width == 1);
    if ((channels != 3 && channels != 4) || !is_packed) {
      throw std::invalid_argument("a row's pixels must be adjacent, in RGB or RGBX");
    }
    chosen.x.source = {0, size.width};
    chosen.y.source = {0, size.height};
    nb::gil_scoped_release released;
    cropper_->from_pixels({picture.data(), size, channels, picture.stride(0)}, chosen, target(row));
  }

 private:
  size_t rows() const { return out_.size() / image_size_; }

  // A row that has no leader yet makes this image its leader.
  Crop crop(size_t row, Size size) {
    if (!leaders_) return cropping_.choose(size, seed_, row);
    if (row >= leaders_->shape(0)) throw std::out_of_range("no such row");
    int64_t &height = (*leaders_)(row, 0), &width = (*leaders_)(row, 1);
    if (!height) std::tie(height, width) = Pair{size.height, size.width};
    return cropping_.follow(checked_size({height, width}), size, seed_, row);
  }

  Target target(size_t row) const {
    if (row >= rows()) throw std::out_of_range("no such row");
    Target target = first_;
    target.data += row * image_size_;
    return target;
  }

  Cropping cropping_;
  uint64_t seed_;
  Flat<uint8_t> out_;
  Levels levels_;
  std::optional<Shapes> leaders_;
  Target first_;
  int64_t image_size_;
  std::unique_ptr<Cropper> cropper_;
};

}  // namespace

NB_MODULE(_image, m) {
  using nb::literals::operator""_a;
  m.attr("MAX_PIXELS") = kMaxPixels;
  m.attr("MAX_SIDE") = kMaxSide;
  m.attr("LONGEST_SIDE") = Cropping::kLongestSide;
  m.def("look_up", look_up, "pixels"_a, "levels"_a, "channels"_a, "out"_a.noconvert());
  m.def("unfilter", unfilter, "stored"_a, "out"_a.noconvert());
  m.def("are_alike",
        [](Pair a, Pair b) { return Cropping::are_alike(checked_size(a), checked_size(b)); });
  nb::class_<Cropping>(m, "Cropping")
      .def_static("random", random_cropping, "shape"_a, "flip"_a, "scale"_a, "ratio"_a,
                  "interpolation"_a)
      .def_static("scaled", scaled_cropping, "shape"_a, "flip"_a, "resized"_a, "covers"_a,
                  "slides"_a, "interpolation"_a);
  nb::class_<Batch>(m, "Batch")
      .def(nb::init<const Cropping&, uint64_t, Flat<uint8_t>, Levels, bool, int64_t,
                    std::optional<Shapes>>(),
           "cropping"_a, "seed"_a, "out"_a.noconvert(), "levels"_a.none(), "portable"_a = false,
           "channels"_a = 3, "leaders"_a.noconvert().none() = nb::none())
      .def("decode", &Batch::decode, "offsets"_a, "data"_a, "exif"_a)
      .def("box", &Batch::box, "row"_a, "shape"_a)
      .def("kept", &Batch::kept, "row"_a, "shape"_a)
      .def("nearest", &Batch::nearest, "row"_a, "shape"_a)
      .def("resize", &Batch::resize, "row"_a, "shape"_a, "pixels"_a);
}
