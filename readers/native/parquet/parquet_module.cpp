#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "parquet/parquet_numbers.h"

namespace nb = nanobind;
using namespace ringfeed::parquet;

namespace {

using Facts = nb::ndarray<int64_t, nb::shape<-1, -1, kFacts>, nb::c_contig, nb::device::cpu>;

// Calls back into Python, from a kernel that has released the GIL.
struct Callbacks : Io {
  nb::handle read_at, decompress;

  static nb::object view(const uint8_t* data, size_t size) {
    char* bytes = const_cast<char*>(reinterpret_cast<const char*>(data));
    PyObject* made = PyMemoryView_FromMemory(bytes, size, PyBUF_READ);
    if (!made) throw nb::python_error();
    return nb::steal(made);
  }

  static bool copy(const nb::object& result, uint8_t* out, size_t size) {
    const auto bytes = nb::cast<nb::bytes>(result);
    if (bytes.size() != size) return false;
    if (size) std::memcpy(out, bytes.data(), size);
    return true;
  }

  bool read(int64_t offset, uint8_t* out, size_t size) override {
    nb::gil_scoped_acquire held;
    return copy(read_at(size, offset), out, size);
  }

  // The input is copied, as a traceback may keep it for longer than the page lives.
  bool inflate(int codec, const uint8_t* in, size_t stored, uint8_t* out, size_t size) override {
    nb::gil_scoped_acquire held;
    return copy(decompress(codec, nb::bytes(in, stored), size), out, size);
  }

  bool has_crc(const uint8_t* data, size_t size, uint32_t crc) override {
    nb::gil_scoped_acquire held;
    const nb::object crc32 = nb::module_::import_("zlib").attr("crc32");
    return nb::cast<uint32_t>(crc32(view(data, size))) == crc;
  }
};

nb::object take(Numbers& numbers, uint32_t rows, nb::callable read_at, nb::callable decompress,
                nb::callable importer) {
  Callbacks io;
  io.read_at = read_at;
  io.decompress = decompress;
  ringfeed::Exported exported;
  {
    nb::gil_scoped_release released;
    if (auto batch = numbers.take(io, rows)) {
      exported.array = ringfeed::FlatExport::of(std::move(*batch));
    }
  }
  if (!exported.array.release) return nb::none();
  return importer(reinterpret_cast<uintptr_t>(&exported.array));
}

}  // namespace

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
  using Spec = std::tuple<int64_t, int64_t, int, bool, bool>;
  nb::class_<Numbers>(m, "Numbers")
      .def("__init__",
           [](Numbers* self, const std::vector<Spec>& columns, int64_t rows) {
             std::vector<ColumnSpec> specs;
             for (const auto& [start, stop, codec, wide, optional] : columns) {
               specs.push_back({start, stop, codec, wide, optional});
             }
             new (self) Numbers(specs, rows);
           })
      .def("take", take);
}
