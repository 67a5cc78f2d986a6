#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "csv/csv_batch.h"

namespace nb = nanobind;
using namespace ringfeed::csv;
using namespace nb::literals;

namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using DialectSpec = std::tuple<uint8_t, int, bool>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

Text text(const Input& data) { return {reinterpret_cast<const char*>(data.data()), data.size()}; }

Dialect to_dialect(const DialectSpec& spec) {
  return {static_cast<char>(std::get<0>(spec)), std::get<1>(spec), std::get<2>(spec)};
}

nb::list cells(const nb::bytes& record, const DialectSpec& spec) {
  const Text data(record.c_str(), record.size());
  const Dialect dialect = to_dialect(spec);
  nb::list list;
  std::string scratch;
  size_t begin = 0;
  split_record(data, 0, dialect, [&](size_t end) {
    const Text cell = unquote(data.substr(begin, end - begin), dialect, scratch);
    list.append(nb::bytes(cell.data(), cell.size()));
    begin = end + 1;
  });
  return list;
}

nb::tuple decode(const Plan& plan, const Input& frame, bool skip, nb::callable importer) {
  ringfeed::Exported exported;
  std::vector<Fault> faults;
  {
    nb::gil_scoped_release released;
    Batch batch = Decoder::decode(plan, text(frame), skip);
    faults = std::move(batch.faults);
    exported.array = ringfeed::FlatExport::of(std::move(batch));
  }
  nb::list list;
  for (const Fault& f : faults) {
    list.append(nb::make_tuple(f.cause, f.row, f.number, nb::bytes(f.cell.data(), f.cell.size())));
  }
  return nb::make_tuple(importer(reinterpret_cast<uintptr_t>(&exported.array)), list);
}

}  // namespace

NB_MODULE(_csv, m) {
  m.attr("NO_QUOTE") = kNoQuote;
  m.attr("MAX_FRAME_BYTES") = kMaxFrameBytes;
  m.attr("INTEGER") = uint32_t{kInteger};
  m.attr("NEGATIVE") = uint32_t{kNegative};
  m.attr("OVER_INT64") = uint32_t{kOverInt64};
  m.attr("INEXACT") = uint32_t{kInexact};
  m.attr("REAL") = uint32_t{kReal};
  m.attr("NON_FINITE") = uint32_t{kNonFinite};
  m.attr("BOOLEAN") = uint32_t{kBoolean};
  m.attr("NULL_WORD") = uint32_t{kNullWord};
  m.attr("COMMA_NUMBER") = uint32_t{kCommaNumber};
  m.attr("OTHER") = uint32_t{kOther};
  nb::enum_<Stop>(m, "Stop")
      .value("NONE", Stop::kNone)
      .value("IN_QUOTE", Stop::kInQuote)
      .value("RUNAWAY", Stop::kRunaway)
      .value("TOO_LONG", Stop::kTooLong);
  nb::enum_<Fault::Cause>(m, "Cause")
      .value("CELL_COUNT", Fault::kCellCount)
      .value("MISFIT", Fault::kMisfit)
      .value("NOT_UTF8", Fault::kNotUtf8);
  nb::enum_<Kind>(m, "Kind")
      .value("INT8", Kind::kInt8)
      .value("INT16", Kind::kInt16)
      .value("INT32", Kind::kInt32)
      .value("INT64", Kind::kInt64)
      .value("UINT8", Kind::kUint8)
      .value("UINT16", Kind::kUint16)
      .value("UINT32", Kind::kUint32)
      .value("UINT64", Kind::kUint64)
      .value("FLOAT32", Kind::kFloat32)
      .value("FLOAT64", Kind::kFloat64)
      .value("BOOL", Kind::kBool)
      .value("STRING", Kind::kString)
      .value("BINARY", Kind::kBinary)
      .value("UNCAST", Kind::kUncast)
      .value("ROW_START", Kind::kRowStart);
  m.def(
      "cut",
      [](const Input& data, size_t target, bool final, size_t limit, const DialectSpec& spec) {
        const Found found = cut(text(data), target, final, limit, to_dialect(spec));
        return std::make_pair(found.end, found.stop);
      },
      Unlocked());
  m.def("starts", [](const Input& frame, const DialectSpec& spec) {
    return ringfeed::found_offsets([&] { return starts(text(frame), to_dialect(spec)); });
  });
  m.def("cells", cells);
  m.def("classify", [](const nb::bytes& cell, uint8_t decimal, std::vector<std::string> nulls) {
    return classify({cell.c_str(), cell.size()}, {static_cast<char>(decimal), std::move(nulls)});
  });
  nb::class_<Plan>(m, "Plan")
      .def(
          "__init__",
          [](Plan* self, const DialectSpec& dialect, uint8_t decimal,
             std::vector<std::string> null_values, bool null_text, size_t width,
             const std::vector<std::tuple<size_t, Kind, bool>>& columns, bool portable) {
            Plan plan{to_dialect(dialect),
                      {static_cast<char>(decimal), std::move(null_values)},
                      null_text,
                      width,
                      {}};
            if (portable) plan.vectors = false;
            for (const auto& [cell, kind, declared] : columns) {
              if (cell >= width) throw std::out_of_range("a column is past the row's end");
              plan.columns.push_back({cell, kind, declared});
            }
            new (self) Plan(std::move(plan));
          },
          "dialect"_a, "decimal"_a, "null_values"_a, "null_text"_a, "width"_a, "columns"_a,
          "portable"_a = false)
      .def(
          "survey", [](const Plan& plan, const Input& frame) { return survey(plan, text(frame)); },
          Unlocked())
      .def("decode", decode);
}
