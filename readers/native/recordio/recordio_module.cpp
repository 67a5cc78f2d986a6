#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/offsets.h"
#include "recordio/sagemaker.h"

namespace nb = nanobind;
using namespace ringfeed;
using namespace ringfeed::recordio;

namespace {

using Input = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RouteSpec = std::tuple<uint8_t, std::string, uint8_t, uint8_t, int64_t>;

Span span(const Input& data) { return {data.data(), data.data() + data.size()}; }

nb::str to_str(const std::string& text) { return nb::str(text.data(), text.size()); }

template <class Work>
auto without_gil(Work&& work) {
  nb::gil_scoped_release released;
  return work();
}

nb::object to_array(Buffer& buffer) {
  uint8_t* data = buffer.release();
  nb::capsule owner(data, [](void* memory) noexcept { std::free(memory); });
  return nb::cast(nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(data, {buffer.size()}, owner));
}

nb::tuple to_python(Table table) {
  nb::list columns, faults;
  for (Column& c : table.columns) {
    columns.append(nb::make_tuple(to_array(c.valid), to_array(c.offsets), to_array(c.values),
                                  to_array(c.bytes)));
  }
  for (const Fault& f : table.faults) {
    faults.append(nb::make_tuple(static_cast<int>(f.cause), f.offset, f.column, f.found));
  }
  return nb::make_tuple(table.rows, columns, faults);
}

nb::list records(const Input& frame, uint8_t dialect) {
  nb::list list;
  for (Records found(span(frame), Dialect{dialect}); found.next();) {
    try {
      const Span payload = found.payload();
      list.append(nb::bytes(payload.begin, payload.size()));
    } catch (const Fault& fault) {
      list.append(nb::make_tuple(static_cast<int>(fault.cause), found.start(), -1, 0));
    }
  }
  return list;
}

nb::list survey(const Input& frame, uint8_t dialect) {
  nb::list list;
  const auto seen = without_gil([&] { return sagemaker::survey(span(frame), Dialect{dialect}); });
  for (const auto& [name, saw] : seen) {
    list.append(nb::make_tuple(name.first, to_str(name.second), saw));
  }
  return list;
}

nb::tuple decode_sagemaker(const Input& frame, uint8_t dialect, const std::vector<RouteSpec>& specs,
                           uint64_t limit) {
  std::vector<sagemaker::Route> routes;
  for (const auto& [field, key, aspect, kind, count] : specs) {
    routes.push_back({{field, key}, sagemaker::Aspect{aspect}, Kind{kind}, count});
  }
  sagemaker::Decoder decoder(std::move(routes), limit);
  Table table = without_gil([&] { return decoder.decode(span(frame), Dialect{dialect}); });
  nb::list unknown;
  for (const auto& [field, key] : decoder.unknown) {
    unknown.append(nb::make_tuple(field, to_str(key)));
  }
  return nb::make_tuple(to_python(std::move(table)), unknown);
}

}  // namespace

NB_MODULE(_recordio, m) {
  m.attr("SAW_MATRIX") = sagemaker::kSawMatrix;
  m.attr("SAW_CONTENT_TYPE") = sagemaker::kSawContentType;
  m.def("cut", [](const Input& data, size_t target, uint64_t limit, size_t group) {
    const Cut found = without_gil([&] { return cut(span(data), target, limit, group); });
    return nb::make_tuple(found.end, static_cast<int>(found.stop));
  });
  m.def("starts", [](const Input& frame, size_t group) {
    return found_offsets([&] { return starts(span(frame), group); });
  });
  m.def("records", records);
  m.def("decode_bytes", [](const Input& frame, uint8_t dialect, const std::vector<bool>& is_text) {
    return to_python(
        without_gil([&] { return decode_bytes(span(frame), Dialect{dialect}, is_text); }));
  });
  m.def("decode_mxnet", [](const Input& frame, uint8_t dialect, int64_t labels, bool with_image) {
    return to_python(without_gil(
        [&] { return decode_mxnet(span(frame), Dialect{dialect}, labels, with_image); }));
  });
  m.def("survey", survey);
  m.def("divide", [](const Input& frame, uint8_t dialect, bool sparse, uint64_t max_cells) {
    nb::gil_scoped_release released;
    return sagemaker::divide(span(frame), Dialect{dialect}, sparse, max_cells);
  });
  m.def("decode_sagemaker", decode_sagemaker);
}
