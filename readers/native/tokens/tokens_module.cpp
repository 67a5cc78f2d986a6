#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "tokens/tokens.h"

namespace nb = nanobind;
using namespace ringfeed::tokens;

namespace {

template <class T>
using Flat = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rows = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class Id>
void widen_windows(Flat<uint8_t> ids, Flat<int64_t> starts, Flat<int64_t> places, Rows out) {
  if (starts.size() != places.size()) throw std::invalid_argument("two arguments differ in size");
  const Windows windows{starts.data(), places.data(), int64_t(starts.size()),
                        int64_t(out.shape(1))};
  nb::gil_scoped_release released;
  widen<Id>(ids.data(), ids.size(), windows, out.data(), out.shape(0));
}

template <class Id>
void define(nb::module_& m, const char* name) {
  using nb::literals::operator""_a;
  m.def(name, widen_windows<Id>, "ids"_a, "starts"_a, "places"_a, "out"_a.noconvert());
}

}  // namespace

NB_MODULE(_tokens, m) {
  define<uint16_t>(m, "widen_uint16");
  define<uint32_t>(m, "widen_uint32");
  define<int32_t>(m, "widen_int32");
}
