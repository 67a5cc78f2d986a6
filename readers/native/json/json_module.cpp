#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "json/json_decode.h"
#include "json/json_documents.h"
#include "json/json_survey.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ringfeed::json;
using ringfeed::utf8::Simd;

namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Writable = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using NodeSpec = std::tuple<Kind, size_t, bool, std::string, std::vector<int>>;

nb::list to_list(const std::vector<Fault>& faults) {
  nb::list list;
  for (const Fault& f : faults) {
    list.append(nb::make_tuple(f.cause, f.line_index, f.line_start, f.at, f.end, f.node));
  }
  return list;
}

nb::tuple to_tuple(const Shape& shape) {
  nb::dict members;
  for (const auto& [name, member] : shape.order) {
    members[nb::str(name.data(), name.size())] = to_tuple(*member);
  }
  nb::object item = shape.item ? nb::object(to_tuple(*shape.item)) : nb::none();
  return nb::make_tuple(shape.seen, item, members);
}

nb::list add(Survey& survey, const Input& frame, bool keep_going) {
  std::vector<Fault> faults;
  {
    nb::gil_scoped_release released;
    faults = survey.add(frame.data(), frame.size(), keep_going);
  }
  return to_list(faults);
}

nb::tuple decode(const Plan& plan, const Input& frame, bool keep_going, nb::callable importer,
                 bool portable) {
  ringfeed::Exported exported;
  std::optional<Decoder> decoder;
  {
    nb::gil_scoped_release released;
    const Simd widest = portable ? Simd::kPortable : Simd::kAvx512;
    decoder.emplace(plan, frame.data(), frame.size(), keep_going, widest);
    decoder->export_to(exported.array);
  }
  nb::list unknown;
  for (const auto& [node, name] : decoder->unknown) unknown.append(nb::make_tuple(node, name));
  nb::bytes starts(decoder->starts.data(), 4 * decoder->starts.size());
  nb::object batch = importer(reinterpret_cast<uintptr_t>(&exported.array));
  return nb::make_tuple(batch, to_list(decoder->faults), unknown, starts, decoder->lone_surrogates);
}

}  // namespace

NB_MODULE(_json, m) {
  m.attr("MAX_DEPTH") = kMaxDepth;
  m.attr("MAX_COLUMNS") = kMaxColumns;
  nb::exception<TooLarge>(m, "TooLarge", PyExc_ValueError);
  nb::enum_<Cause>(m, "Cause")
      .value("SYNTAX", Cause::kSyntax)
      .value("UNFINISHED", Cause::kUnfinished)
      .value("NOT_OBJECT", Cause::kNotObject)
      .value("NOT_UTF8", Cause::kNotUtf8)
      .value("TOO_DEEP", Cause::kTooDeep)
      .value("MISFIT", Cause::kMisfit);
  nb::enum_<Kind>(m, "Kind")
      .value("NULL", Kind::kNull)
      .value("BOOL", Kind::kBool)
      .value("INT", Kind::kInt)
      .value("UINT", Kind::kUint)
      .value("FLOAT", Kind::kFloat)
      .value("STRING", Kind::kString)
      .value("JSON", Kind::kJson)
      .value("LIST", Kind::kList)
      .value("FIXED_LIST", Kind::kFixedList)
      .value("MAP", Kind::kMap)
      .value("STRUCT", Kind::kStruct)
      .value("TEXT", Kind::kText);
  nb::enum_<Seen>(m, "Seen", nb::is_arithmetic())
      .value("BOOL", kSeenBool)
      .value("INTEGER", kSeenInteger)
      .value("FLOAT", kSeenFloat)
      .value("STRING", kSeenString)
      .value("ARRAY", kSeenArray)
      .value("OBJECT", kSeenObject)
      .value("NOT_INT64", kNotInt64)
      .value("NOT_UINT64", kNotUint64)
      .value("NOT_DOUBLE", kNotDouble)
      .value("UNWIELDY", kUnwieldy)
      .value("DISJOINT", kDisjoint);
  nb::enum_<Stop>(m, "Stop")
      .value("FINE", Stop::kFine)
      .value("SYNTAX", Stop::kSyntax)
      .value("AFTER_ARRAY", Stop::kAfterArray)
      .value("TOO_DEEP", Stop::kTooDeep)
      .value("NOT_ARRAY", Stop::kNotArray)
      .value("NO_FIELD", Stop::kNoField)
      .value("CUT", Stop::kCut);
  nb::class_<Documents>(m, "Documents")
      .def(nb::init<std::vector<std::string>>())
      .def(
          "rewrite",
          [](Documents& self, const Writable& data) {
            return self.rewrite(data.data(), data.size());
          },
          "data"_a.noconvert(), nb::call_guard<nb::gil_scoped_release>())
      .def("finish", &Documents::finish)
      .def_ro("crowded", &Documents::crowded)
      .def_ro("stop", &Documents::stop);
  m.def("starts", [](const Input& frame) {
    return ringfeed::found_offsets([&] { return starts(frame.data(), frame.size()); });
  });
  nb::class_<Survey>(m, "Survey")
      .def(
          "__init__",
          [](Survey* self, const std::optional<std::vector<std::string>>& wanted) {
            if (wanted) {
              new (self) Survey(Survey::Names(wanted->begin(), wanted->end()));
            } else {
              new (self) Survey();
            }
          },
          "wanted"_a.none())
      .def_rw("bare", &Survey::bare)
      .def("add", add)
      .def("shape", [](const Survey& survey) { return to_tuple(survey.root); });
  nb::class_<Plan>(m, "Plan")
      .def("__init__",
           [](Plan* self, const std::vector<NodeSpec>& specs, bool selective, bool bare) {
             std::vector<Node> nodes;
             for (const auto& [kind, size, declared, name, children] : specs) {
               nodes.push_back({kind, size, declared, name, children});
             }
             new (self) Plan(std::move(nodes), selective, bare);
           })
      .def("decode", decode, "frame"_a, "keep_going"_a, "importer"_a, "portable"_a = false);
}
