#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "csv/csv_loose.h"
#include "csv/csv_survey.h"

namespace nb = nanobind;
using namespace ringfeed::csv;
using namespace nb::literals;

namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using DialectSpec = std::tuple<std::string, int, bool, int, bool>;
using SpellingSpec = std::tuple<uint8_t, std::vector<std::string>, std::string>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

Text text(const Input& data) { return {reinterpret_cast<const char*>(data.data()), data.size()}; }

LooseDialect to_loose(const DialectSpec& spec) {
  const auto& [delimiter, quote, stray_quotes, escape, skip_spaces] = spec;
  return {delimiter, quote, stray_quotes, escape, skip_spaces};
}

bool is_plain(const DialectSpec& spec) {
  const LooseDialect loose = to_loose(spec);
  return loose.delimiter.size() == 1 && loose.escape == kNoEscape &&
         !(loose.skip_spaces && loose.delimiter == " ");
}

Dialect to_dialect(const DialectSpec& spec) {
  if (!is_plain(spec)) throw std::invalid_argument("this dialect must be tidied first");
  const LooseDialect loose = to_loose(spec);
  return {loose.delimiter[0], loose.quote, loose.stray_quotes, loose.skip_spaces};
}

Spelling to_spelling(const SpellingSpec& spec) {
  const auto& [decimal, null_values, thousands] = spec;
  return {static_cast<char>(decimal), null_values, thousands};
}

nb::bytes to_bytes(Text text) { return nb::bytes(text.data(), text.size()); }

nb::list cells(const nb::bytes& record, const DialectSpec& spec) {
  const LooseDialect dialect = to_loose(spec);
  LooseRecords records({record.c_str(), record.size()}, dialect);
  records.read(0);
  nb::list list;
  for (size_t i = 0; i < records.size(); ++i) list.append(to_bytes(records.cell(i)));
  return list;
}

nb::bytes tidied(const Input& frame, const DialectSpec& spec, size_t width, bool pads,
                 bool drops_last_cell, bool drops_empty_rows) {
  std::string out;
  {
    nb::gil_scoped_release released;
    out = tidy(text(frame), to_loose(spec), {width, pads, drops_last_cell, drops_empty_rows});
  }
  return to_bytes(out);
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
    list.append(nb::make_tuple(f.cause, f.row, f.number, to_bytes(f.cell)));
  }
  return nb::make_tuple(importer(reinterpret_cast<uintptr_t>(&exported.array)), list);
}

}  // namespace

NB_MODULE(_csv, m) {
  m.attr("NO_QUOTE") = kNoQuote;
  m.attr("NO_ESCAPE") = kNoEscape;
  m.attr("ABSENT") = std::string(kAbsent);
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
      .value("NOT_UTF8", Fault::kNotUtf8)
      .value("ESCAPED_QUOTE", Fault::kEscapedQuote)
      .value("EMPTY_ROW", Fault::kEmptyRow);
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
        const Found found = is_plain(spec) ? cut(text(data), target, final, limit, to_dialect(spec))
                                           : cut(text(data), target, final, limit, to_loose(spec));
        return std::make_pair(found.end, found.stop);
      },
      Unlocked());
  m.def("starts", [](const Input& frame, const DialectSpec& spec) {
    return ringfeed::found_offsets([&] {
      return is_plain(spec) ? starts(text(frame), to_dialect(spec))
                            : starts(text(frame), to_loose(spec));
    });
  });
  m.def("rows_end", [](const Input& data, const std::string& delimiter) {
    return rows_end(text(data), delimiter);
  });
  m.def("cells", cells);
  m.def("tidy", tidied, "frame"_a, "dialect"_a, "width"_a, "pads"_a, "drops_last_cell"_a,
        "drops_empty_rows"_a);
  m.def("classify", [](const nb::bytes& cell, const SpellingSpec& spelling) {
    return classify({cell.c_str(), cell.size()}, to_spelling(spelling));
  });
  nb::class_<Tally>(m, "Tally")
      .def(nb::init<>())
      .def_ro("seen", &Tally::seen)
      .def_ro("numbers", &Tally::numbers)
      .def_ro("others", &Tally::others)
      .def_ro("grouping", &Tally::grouping)
      .def_ro("nulls", &Tally::nulls)
      .def_ro("dressed", &Tally::dressed)
      .def_ro("is_text", &Tally::is_text)
      .def("words", [](const Tally& tally) {
        nb::list list;
        for (const std::string& word : tally.words) list.append(to_bytes(word));
        return list;
      });
  nb::class_<Plan>(m, "Plan")
      .def(
          "__init__",
          [](Plan* self, const DialectSpec& dialect, const SpellingSpec& spelling,
             std::vector<std::string> text_nulls, size_t width,
             const std::vector<std::tuple<size_t, Kind, bool>>& columns, bool portable) {
            Plan plan{to_dialect(dialect), to_spelling(spelling), std::move(text_nulls), width, {}};
            if (portable) plan.vectors = false;
            for (const auto& [cell, kind, declared] : columns) {
              if (cell >= width) throw std::out_of_range("a column is past the row's end");
              plan.columns.push_back({cell, kind, declared});
            }
            new (self) Plan(std::move(plan));
          },
          "dialect"_a, "spelling"_a, "text_nulls"_a, "width"_a, "columns"_a, "portable"_a = false)
      .def_rw("refuses_empty_rows", &Plan::refuses_empty_rows)
      .def(
          "survey",
          [](const Plan& plan, const Input& frame, const std::vector<Tally*>& tallies) {
            return survey(plan, text(frame), tallies);
          },
          Unlocked())
      .def("decode", decode);
}
