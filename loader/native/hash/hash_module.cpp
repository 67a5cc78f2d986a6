#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "capsules.h"
#include "hash/buckets.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ringfeed::hash;

namespace {

using Matrix = nb::ndarray<int64_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Column column_of(const ArrowSchema& type, const ArrowArray& array) {
  if (type.dictionary || std::strlen(type.format) != 1) {
    throw std::invalid_argument("not text or integers");
  }
  const auto buffer = [&](int i) {
    return i < array.n_buffers ? static_cast<const uint8_t*>(array.buffers[i]) : nullptr;
  };
  const uint8_t* const validity = array.null_count ? buffer(0) : nullptr;
  return {type.format[0], validity, buffer(1), buffer(2), static_cast<size_t>(array.offset)};
}

void fill(nb::handle schema_capsule, nb::handle array_capsule, const std::vector<int64_t>& indices,
          uint32_t seed, uint64_t buckets, Matrix out) {
  const auto [schema, batch] = ringfeed::borrow_batch(schema_capsule, array_capsule);
  if (int64_t(out.shape(0)) != batch.length || out.shape(1) != indices.size()) {
    throw std::invalid_argument("the output has the wrong size");
  }
  std::vector<Column> columns;
  for (const int64_t i : indices) {
    if (i < 0 || i >= batch.n_children) throw std::out_of_range("no such column");
    columns.push_back(column_of(*schema.children[i], *batch.children[i]));
  }
  nb::gil_scoped_release released;
  Hasher(seed, buckets).fill(columns, batch.length, out.data());
}

}  // namespace

NB_MODULE(_hash, m) {
  m.def("fill", fill, "schema"_a, "array"_a, "indices"_a, "seed"_a, "buckets"_a,
        "out"_a.noconvert());
}
