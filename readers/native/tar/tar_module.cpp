#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "tar/tar_columns.h"

namespace nb = nanobind;
using namespace ringfeed::tar;
using namespace nb::literals;

namespace {

template <class T>
using Vector = const nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>&;
using Input = Vector<const uint8_t>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

Text text(Input data) { return {reinterpret_cast<const char*>(data.data()), data.size()}; }

nb::bytes to_bytes(Text name) { return nb::bytes(name.data(), name.size()); }

nb::tuple add(Keys& keys, Input frame) {
  const Keys::Verdict verdict = [&] {
    nb::gil_scoped_release released;
    return keys.add(text(frame));
  }();
  return nb::make_tuple(verdict.offset, to_bytes(verdict.key), verdict.lacking);
}

nb::list to_list(const std::vector<Fault>& faults) {
  nb::list list;
  for (const Fault& f : faults) {
    list.append(nb::make_tuple(f.cause, f.offset, to_bytes(f.key), to_bytes(f.field)));
  }
  return list;
}

size_t fill(const Columns& columns, const std::string& name, Vector<uint8_t> validity,
            Vector<int64_t> offsets, Vector<uint8_t> values) {
  if (8 * validity.size() < columns.rows || offsets.size() <= columns.rows) {
    throw std::invalid_argument("the buffers are too small");
  }
  return columns.fill(name, validity.data(), offsets.data(), values.data(), values.size());
}

}  // namespace

NB_MODULE(_tar, m) {
  m.attr("MAX_HEADER_BYTES") = kMaxHeaderBytes;
  nb::enum_<Stop>(m, "Stop")
      .value("FINE", Stop::kFine)
      .value("CUT", Stop::kCut)
      .value("BAD_HEADER", Stop::kBadHeader)
      .value("LONG_HEADER", Stop::kLongHeader)
      .value("TOO_LONG", Stop::kTooLong)
      .value("NO_END", Stop::kNoEnd)
      .value("AFTER_END", Stop::kAfterEnd);
  m.def(
      "cut",
      [](Input data, size_t target, bool final, uint64_t limit, bool concatenated, bool stem) {
        const Cut found = cut(text(data), target, final, {limit, concatenated, stem});
        return std::make_pair(found.end, found.stop);
      },
      Unlocked());
  m.def("starts", [](Input frame, bool stem) {
    return ringfeed::found_offsets([&] { return starts(text(frame), stem); });
  });
  nb::class_<Keys>(m, "Keys")
      .def(nb::init<const std::vector<std::string>&, bool>())
      .def("add", add);
  nb::class_<Columns>(m, "Columns")
      .def(
          "__init__",
          [](Columns* self, Input frame, bool stem) { new (self) Columns(text(frame), stem); },
          "frame"_a.noconvert(), "stem"_a, nb::keep_alive<1, 2>(), Unlocked())
      .def_ro("rows", &Columns::rows)
      .def("faults", [](const Columns& columns) { return to_list(columns.faults); })
      .def("links", [](const Columns& columns) { return to_list(columns.links); })
      .def("sizes", &Columns::sizes)
      .def("fill", fill, "name"_a, "validity"_a.noconvert(), "offsets"_a.noconvert(),
           "values"_a.noconvert(), Unlocked());
}
