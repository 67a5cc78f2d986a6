#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "lines/lines.h"

namespace nb = nanobind;
namespace lines = ringfeed::lines;
namespace utf8 = ringfeed::utf8;
using namespace nb::literals;

template <typename T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Data = const Array<const uint8_t>&;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

NB_MODULE(_lines, m) {
  nb::enum_<utf8::Simd>(m, "Simd")
      .value("PORTABLE", utf8::Simd::kPortable)
      .value("AVX2", utf8::Simd::kAvx2)
      .value("AVX512", utf8::Simd::kAvx512);
  nb::exception<lines::TooManyLines>(m, "TooManyLines", PyExc_ValueError);
  m.def(
      "find",
      [](Data data, uint8_t delimiter, size_t start) {
        return lines::find(data.data(), data.size(), delimiter, start);
      },
      "data"_a, "delimiter"_a, "start"_a = 0, Unlocked());
  m.def("ends", [](Data data, uint8_t delimiter) {
    return ringfeed::found_offsets(
        [&] { return lines::ends(data.data(), data.size(), delimiter); });
  });
  m.def(
      "last_end",
      [](Data data, uint8_t delimiter) {
        return lines::last_end(data.data(), data.size(), delimiter);
      },
      "data"_a, "delimiter"_a, Unlocked());
  m.def(
      "find_long",
      [](Data data, uint8_t delimiter, size_t limit) {
        return lines::find_long(data.data(), data.size(), delimiter, limit);
      },
      "data"_a, "delimiter"_a, "limit"_a, Unlocked());
  m.def(
      "count",
      [](Data data, uint8_t delimiter, utf8::Simd widest) {
        return lines::count(data.data(), data.size(), delimiter, widest);
      },
      "data"_a, "delimiter"_a, "widest"_a = utf8::Simd::kAvx512, Unlocked());
  m.def(
      "split",
      [](Data data, uint8_t delimiter, bool strip_cr, bool validate, const Array<int32_t>& offsets,
         const Array<uint8_t>& values, size_t rows, utf8::Simd widest) {
        if (rows >= offsets.size()) throw std::length_error("the offsets are too few");
        if (!rows) offsets(0) = 0;
        if (offsets(rows) < 0 || values.size() < offsets(rows) + data.size()) {
          throw std::length_error("the values have too little room");
        }
        lines::Column column{offsets.data(), offsets.size() - 1, values.data(), rows};
        const lines::Rules rules{delimiter, strip_cr, validate, widest};
        auto invalid = lines::split(data.data(), data.size(), rules, column);
        return std::make_pair(column.rows, std::move(invalid));
      },
      "data"_a, "delimiter"_a, "strip_cr"_a, "validate"_a, "offsets"_a.noconvert(),
      "values"_a.noconvert(), "rows"_a = 0, "widest"_a = utf8::Simd::kAvx512, Unlocked());
  m.def(
      "is_utf8",
      [](Data data, utf8::Simd widest) { return utf8::is_valid(data.data(), data.size(), widest); },
      "data"_a, "widest"_a = utf8::Simd::kAvx512, Unlocked());
}
