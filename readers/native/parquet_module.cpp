#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "parquet.h"

namespace nb = nanobind;
using namespace ringfeed::parquet;
using Facts = nb::ndarray<int64_t, nb::shape<-1, -1, kFacts>, nb::c_contig, nb::device::cpu>;

NB_MODULE(_parquet, m) {
  m.def(
      "read_footer",
      [](nb::bytes footer, Facts facts) {
        const auto* data = reinterpret_cast<const uint8_t*>(footer.c_str());
        const size_t size = footer.size();
        nb::gil_scoped_release released;
        return read_footer(data, size, facts.data(), facts.shape(0), facts.shape(1));
      },
      nb::arg("footer"), nb::arg("facts").noconvert());
}
