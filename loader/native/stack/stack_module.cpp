#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string_view>

#include "capsules.h"
#include "stack/pad.h"
#include "stack/stack.h"

namespace nb = nanobind;
using namespace ringfeed::stack;

namespace {

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Level level_of(const ArrowArray& array) {
  auto buffer = [&](int i) {
    return i < array.n_buffers ? static_cast<const uint8_t*>(array.buffers[i]) : nullptr;
  };
  return {array.null_count ? buffer(0) : nullptr, buffer(1), array.offset, array.length};
}

char code_of(const ArrowSchema& type) {
  const std::string_view format = type.format, stem = format.substr(0, 2);
  if (!type.dictionary) {
    if (format.size() == 1) return format[0];
    if (format == "tdD" || format == "tts" || format == "ttm") return 'i';
    if (stem == "td" || stem == "tt" || stem == "ts" || stem == "tD") return 'l';
  }
  throw std::invalid_argument("not a number type");
}

Wrap wrap_of(std::string_view format) {
  if (format == "+l") return Wrap::kList;
  if (format == "+L") return Wrap::kLargeList;
  if (format == "+w:1") return Wrap::kSingle;
  return Wrap::kNone;
}

Column column_of(const ArrowSchema& type, const ArrowArray& array, bool masked) {
  const Wrap wrap = wrap_of(type.format);
  if (wrap == Wrap::kNone) return {code_of(type), wrap, level_of(array), level_of(array), masked};
  return {code_of(*type.children[0]), wrap, level_of(array), level_of(*array.children[0]), masked};
}

std::optional<std::tuple<int, int64_t, int64_t>> stack_batch(
    nb::handle schema_capsule, nb::handle array_capsule, const std::vector<int64_t>& indices,
    const std::vector<bool>& masked, char code, std::optional<nb::bytes> fill, Flat<uint8_t> out) {
  const auto [schema, batch] = ringfeed::borrow_batch(schema_capsule, array_capsule);
  if (fill && int64_t(fill->size()) != width_of(code)) {
    throw std::invalid_argument("the fill has the wrong size");
  }
  std::vector<Column> columns;
  for (const int64_t i : indices) {
    if (i < 0 || i >= batch.n_children) throw std::out_of_range("no such column");
    const bool is_masked = masked.at(columns.size());
    columns.push_back(column_of(*schema.children[i], *batch.children[i], is_masked));
  }
  const void* filler = fill ? fill->c_str() : nullptr;
  nb::gil_scoped_release released;
  const auto failure = stack(columns, batch.length, code, filler, out.data(), out.size());
  if (!failure) return std::nullopt;
  return std::tuple(int(failure->fault), failure->column, failure->row);
}

std::optional<nb::bytes> convert_one(nb::bytes value, char from, char to) {
  if (from == 'b' || int64_t(value.size()) != width_of(from)) {
    throw std::invalid_argument("not a number of that type");
  }
  char out[8];
  if (converter(from, to)(value.c_str(), out, 1) >= 0) return std::nullopt;
  return nb::bytes(out, width_of(to));
}

int64_t convert_all(Flat<const uint8_t> values, char from, char to, Flat<uint8_t> out) {
  const Conversion convert(from, to);
  const int64_t count = values.size() / convert.from_width;
  if (int64_t(out.size()) != count * convert.to_width) {
    throw std::invalid_argument("the output has the wrong size");
  }
  nb::gil_scoped_release released;
  return convert(values.data(), out.data(), count);
}

int64_t rows_of(const Flat<const int64_t>& offsets) {
  if (offsets.size() == 0) throw std::invalid_argument("there are no offsets");
  return offsets.size() - 1;
}

std::pair<int64_t, int64_t> row_extremes(Flat<const int64_t> offsets) {
  return extremes(offsets.data(), rows_of(offsets));
}

void pad_rows(Flat<const int64_t> offsets, Flat<const uint8_t> values, int64_t item_size, char from,
              char to, nb::bytes fill, int64_t length, int64_t kept, bool left, Flat<uint8_t> out) {
  const Conversion convert(from, to);
  if (int64_t(fill.size()) != convert.to_width) {
    throw std::invalid_argument("the fill has the wrong size");
  }
  const Ragged ragged{offsets.data(), rows_of(offsets), values.data(), int64_t(values.size()),
                      item_size};
  const Padding padding{length, kept, left, fill.c_str()};
  nb::gil_scoped_release released;
  pad(ragged, convert, padding, out.data(), out.size());
}

}  // namespace

NB_MODULE(_stack, m) {
  using nb::literals::operator""_a;
  m.attr("MISSING") = int(Fault::kMissing);
  m.attr("LONG") = int(Fault::kLong);
  m.attr("MISFIT") = int(Fault::kMisfit);
  m.def("stack", stack_batch, "schema"_a, "array"_a, "indices"_a, "masked"_a, "code"_a,
        "fill"_a.none(), "out"_a.noconvert());
  m.def("convert", convert_one, "value"_a, "source"_a, "target"_a);
  m.def("convert_all", convert_all, "values"_a, "source"_a, "target"_a, "out"_a.noconvert());
  m.def("extremes", row_extremes, "offsets"_a);
  m.def("pad", pad_rows, "offsets"_a, "values"_a, "item_size"_a, "source"_a, "target"_a, "fill"_a,
        "length"_a, "kept"_a, "left"_a, "out"_a.noconvert());
}
