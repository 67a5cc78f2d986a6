#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "pack/best_fit.h"
#include "pack/packed_rows.h"

namespace nb = nanobind;
using namespace ringfeed;

namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Numbers = Flat<const int64_t>;

void require_same(size_t size, size_t other) {
  if (size != other) throw std::invalid_argument("two arguments differ in size");
}

pack::Numbers place(Numbers sizes, int64_t length, uint64_t seed, Flat<int64_t> places) {
  require_same(sizes.size(), places.size());
  nb::gil_scoped_release released;
  return pack::place(sizes.data(), sizes.size(), length, seed, places.data());
}

// It holds the arrays that it points into.
class Writer {
 public:
  Writer(Numbers places, Numbers sizes, Numbers used, int64_t length)
      : places_(places), sizes_(sizes), used_(used), length_(length) {
    require_same(places.size(), sizes.size());
  }

  void values(Numbers starts, Numbers stops, Flat<const uint8_t> values, nb::bytes eos,
              nb::bytes pad, Flat<uint8_t> out) const {
    require_same(starts.size(), sizes_.size());
    require_same(stops.size(), sizes_.size());
    require_same(eos.size(), pad.size());
    stack::with_word(pad.size(), [&](auto word) {
      using Word = decltype(word);
      const Word last = stack::load<Word>(eos.c_str(), 0), rest = stack::load<Word>(pad.c_str(), 0);
      nb::gil_scoped_release released;
      rows().write_values(starts.data(), stops.data(), values.data(), values.size(), last, rest,
                          out.data(), out.size());
    });
  }

  void positions(Flat<uint8_t> out) const {
    nb::gil_scoped_release released;
    rows().write_positions(out.data(), out.size());
  }

  void mask(Flat<uint8_t> out) const {
    nb::gil_scoped_release released;
    rows().write_mask(out.data(), out.size());
  }

 private:
  pack::PackedRows rows() const {
    return pack::PackedRows(places_.data(), sizes_.data(), sizes_.size(), used_.data(),
                            used_.size(), length_);
  }

  Numbers places_, sizes_, used_;
  int64_t length_;
};

}  // namespace

NB_MODULE(_pack, m) {
  using nb::literals::operator""_a;
  m.def("place", place, "sizes"_a, "length"_a, "seed"_a, "places"_a.noconvert());
  nb::class_<Writer>(m, "Writer")
      .def(nb::init<Numbers, Numbers, Numbers, int64_t>(), "places"_a, "sizes"_a, "used"_a,
           "length"_a)
      .def("values", &Writer::values, "starts"_a, "stops"_a, "values"_a, "eos"_a, "pad"_a,
           "out"_a.noconvert())
      .def("positions", &Writer::positions, "out"_a.noconvert())
      .def("mask", &Writer::mask, "out"_a.noconvert());
}
