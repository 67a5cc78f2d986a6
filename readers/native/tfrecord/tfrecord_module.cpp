#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "tfrecord/example_export.h"
#include "tfrecord/example_survey.h"
#include "tfrecord/tfrecord.h"

namespace nb = nanobind;
using namespace ringfeed;
using namespace nb::literals;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Input = Vector<const uint8_t>;
using ColumnSpec = std::tuple<uint8_t, bool, bool, std::vector<int64_t>>;

Span span(const Input& data) { return {data.data(), data.data() + data.size()}; }

nb::str to_str(Span text) { return nb::str(text.text().data(), text.size()); }

template <class Work>
auto without_gil(Work&& work) {
  nb::gil_scoped_release released;
  return work();
}

nb::list to_list(const std::vector<example::Fault>& faults) {
  nb::list list;
  for (const auto& f : faults) list.append(nb::make_tuple(f.cause, f.offset, f.column, f.found));
  return list;
}

nb::tuple cut(const Input& data, size_t target, uint64_t limit) {
  const auto [end, stop] = without_gil([&] { return tfrecord::cut(span(data), target, limit); });
  return nb::make_tuple(end, stop == tfrecord::Stop::kHeaderCrc, stop == tfrecord::Stop::kTooLong);
}

nb::list records(const Input& frame) {
  std::vector<std::tuple<size_t, Span, bool>> found;
  without_gil([&] {
    tfrecord::for_each_record(span(frame), [&](size_t offset, Span payload) {
      found.emplace_back(offset, payload, tfrecord::crc_matches(payload));
    });
  });
  nb::list list;
  for (const auto& [offset, payload, sound] : found) {
    if (sound) {
      list.append(nb::bytes(payload.begin, payload.size()));
    } else {
      list.append(offset);
    }
  }
  return list;
}

std::tuple<size_t, std::vector<size_t>> copy_payloads(const Input& frame, Vector<int64_t> offsets,
                                                      Vector<uint8_t> values) {
  nb::gil_scoped_release released;
  return tfrecord::copy_payloads(span(frame), offsets.data(), offsets.size(), values.data(),
                                 values.size());
}

nb::tuple survey(const Input& frame, bool sequences) {
  const auto found = without_gil([&] { return example::survey(span(frame), sequences); });
  nb::list keys;
  for (size_t i = 0; i < found.keys.size(); ++i) {
    if (found.first[i][example::kNoKind] < 0) continue;
    keys.append(
        nb::make_tuple(int{found.keys[i].part}, to_str(found.keys[i].name), found.first[i]));
  }
  return nb::make_tuple(keys, to_list(found.faults), found.foreign);
}

nb::tuple decode(const example::Plan& plan, const Input& frame, nb::callable importer) {
  ringfeed::Exported exported;
  std::vector<example::Fault> faults;
  std::vector<example::Keys::Key> keys;
  without_gil([&] {
    example::Scan scan(plan, span(frame));
    exported.array = example::Export::of(example::Batch(plan, scan));
    faults = std::move(scan.faults);
    keys = scan.unknown();
  });
  nb::list unknown;
  for (const auto& key : keys) unknown.append(to_str(key.name));
  nb::object batch = importer(reinterpret_cast<uintptr_t>(&exported.array));
  return nb::make_tuple(batch, to_list(faults), unknown);
}

}  // namespace

NB_MODULE(_tfrecord, m) {
  m.attr("LIST") = example::kList;
  m.attr("LARGE_LIST") = example::kLargeList;
  m.attr("MAX_BATCH_BYTES") = example::kMaxBatchBytes;
  m.def(
      "crc32c",
      [](const Input& data, bool portable) {
        nb::gil_scoped_release released;
        return (portable ? crc32c::portable : crc32c::compute)(data.data(), data.size());
      },
      "data"_a, "portable"_a = false);
  m.def("cut", cut);
  m.def("count", [](const Input& frame) {
    return without_gil([&] { return tfrecord::count_records(span(frame)); });
  });
  m.def("starts", [](const Input& frame) {
    return found_offsets([&] { return tfrecord::starts(span(frame)); });
  });
  m.def("records", records);
  m.def("copy_payloads", copy_payloads, "frame"_a, "offsets"_a.noconvert(), "values"_a.noconvert());
  m.def("survey", survey);
  nb::class_<example::Plan>(m, "Plan")
      .def(
          "__init__",
          [](example::Plan* self, const std::vector<ColumnSpec>& specs,
             example::Plan::Routes context, std::optional<example::Plan::Routes> feature_lists) {
            std::vector<example::Column> columns;
            for (const auto& [kind, text, large, levels] : specs) {
              columns.emplace_back(example::Kind{kind}, text, large, levels);
            }
            new (self)
                example::Plan{std::move(columns), std::move(context), std::move(feature_lists)};
          },
          "columns"_a, "context"_a, "feature_lists"_a.none())
      .def("decode", decode);
}
