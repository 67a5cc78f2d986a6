#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "hash/murmur.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ringfeed::hash;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Matrix = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void fill(const std::vector<std::tuple<Kind, Bytes, Bytes, Bytes>>& given, uint32_t seed,
          uint64_t buckets, Matrix out) {
  if (out.shape(1) != given.size()) throw std::invalid_argument("the output has the wrong size");
  std::vector<Column> columns;
  for (const auto& [kind, values, text, nulls] : given) {
    columns.push_back(
        {kind, values.data(), values.size(), text.data(), text.size(), nulls.data(), nulls.size()});
  }
  nb::gil_scoped_release released;
  Hasher(seed, buckets).fill(columns, out.shape(0), out.data());
}

}  // namespace

NB_MODULE(_hash, m) {
  nb::enum_<Kind>(m, "Kind")
      .value("TEXT", Kind::kText)
      .value("LARGE_TEXT", Kind::kLargeText)
      .value("SIGNED", Kind::kSigned)
      .value("UNSIGNED", Kind::kUnsigned);
  m.def("fill", fill, "columns"_a, "seed"_a, "buckets"_a, "out"_a.noconvert());
}
