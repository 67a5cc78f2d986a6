#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "parquet/parquet_columns.h"
#include "parquet/parquet_sizes.h"

namespace nb = nanobind;
using namespace ringfeed::parquet;

namespace {

using Chunks = nb::ndarray<int64_t, nb::shape<-1, -1, 6>, nb::c_contig, nb::device::cpu>;
using Selected = nb::ndarray<const int64_t, nb::shape<-1, 5>, nb::c_contig, nb::device::cpu>;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A Python object's bytes. The last to hold them may be a kernel that has released the GIL.
Held held(const nb::object& object) {
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(object.ptr(), view.get(), PyBUF_SIMPLE)) throw nb::python_error();
  const auto* const data = static_cast<const uint8_t*>(view->buf);
  const ringfeed::Span bytes{data, data + view->len};
  return {bytes, std::shared_ptr<Py_buffer>(view.release(), [](Py_buffer* done) {
            nb::gil_scoped_acquire acquired;
            PyBuffer_Release(done);
            delete done;
          })};
}

// A view for one call. It keeps nothing alive.
nb::object viewed(ringfeed::Span bytes, int access = PyBUF_READ) {
  char* const data = reinterpret_cast<char*>(const_cast<uint8_t*>(bytes.begin));
  const nb::object view = nb::steal(PyMemoryView_FromMemory(data, bytes.size(), access));
  if (!view) throw nb::python_error();
  return view;
}

// A very large page comes from Arrow's pool, as malloc would fault its memory in each time.
Held allocated(size_t size) {
  if (size > ringfeed::Spares::kMost) {
    nb::gil_scoped_acquire acquired;
    return held(nb::module_::import_("pyarrow").attr("allocate_buffer")(size));
  }
  const auto buffer = std::make_shared<ringfeed::Buffer>();
  uint8_t* const data = buffer->room(size);
  return {{data, data + size}, buffer};
}

// Spares a large page its copy. It is empty unless all of the bytes are there to be mapped.
Held mapped(int descriptor, int64_t offset, size_t size) {
  constexpr int kPopulateRead = 22;  // since Linux 5.14. It fails where a read would be fatal
  const size_t lead = offset % sysconf(_SC_PAGESIZE), length = lead + size;
  void* const pages = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor, offset - lead);
  if (pages == MAP_FAILED) return {};
  const std::shared_ptr<void> owner(pages, [length](void* done) { munmap(done, length); });
  if (madvise(pages, length, kPopulateRead)) return {};
  const auto* const data = static_cast<const uint8_t*>(pages);
  return {{data + lead, data + length}, owner};
}

// Reads a local file by its descriptor. For all else it takes the GIL back, and calls Python.
struct Callbacks : Io {
  nb::handle read_at, decompress;
  std::pair<int, size_t> local{-1, 0};  // the descriptor, and the least that is mapped

  Callbacks(nb::handle source, nb::handle decompress) : read_at(source), decompress(decompress) {
    nb::try_cast(source, local);
  }

  // After a failed read the kernel declines, and pyarrow reads again and reports it.
  Held read(int64_t offset, size_t size) override {
    const auto [descriptor, least_mapped] = local;
    if (descriptor < 0) {
      nb::gil_scoped_acquire acquired;
      return held(read_at(size, offset));
    }
    const Held pages = size < least_mapped ? Held{} : mapped(descriptor, offset, size);
    if (pages.owner) return pages;
    const Held room = allocated(size);
    const ssize_t count = pread(descriptor, const_cast<uint8_t*>(room.bytes.begin), size, offset);
    return room.part(0, std::max<ssize_t>(count, 0));
  }

  Held inflate(int codec, const Held& stored, size_t size) override {
    const Held room = allocated(size + 1);  // so that a page that is too long shows it
    nb::gil_scoped_acquire acquired;
    const Held made =
        held(decompress(codec, viewed(stored.bytes), viewed(room.bytes, PyBUF_WRITE)));
    return made.bytes.begin == room.bytes.begin ? Held{made.bytes, room.owner} : made;
  }

  bool has_crc(const Held& stored, uint32_t crc) override {
    nb::gil_scoped_acquire acquired;
    const nb::object crc32 = nb::module_::import_("isal.isal_zlib").attr("crc32");
    return nb::cast<uint32_t>(crc32(viewed(stored.bytes))) == crc;
  }
};

nb::object take(Columns& columns, uint32_t rows, nb::object source, nb::callable decompress,
                nb::callable importer, std::optional<Bytes> lent) {
  Callbacks io(source, decompress);
  ringfeed::Exported exported;
  ringfeed::Room room;
  if (lent) room = {lent->data(), lent->size()};
  bool took;
  {
    nb::gil_scoped_release released;
    took = columns.take(io, rows, room, exported.array);
  }
  if (!took) return nb::none();
  return importer(reinterpret_cast<uintptr_t>(&exported.array));
}

using Start = std::tuple<int64_t, int64_t, int64_t, int64_t>;

std::vector<std::vector<Start>> find_starts(Columns& columns, int64_t largest, nb::object source,
                                            nb::callable decompress) {
  Callbacks io(source, decompress);
  nb::gil_scoped_release released;
  std::vector<std::vector<PageStart>> found;
  std::vector<std::vector<Start>> out;
  if (!columns.find_starts(io, largest, found)) return out;
  for (const auto& starts : found) {
    auto& own = out.emplace_back();
    for (const auto& [offset, levels, rows, uses_dictionary] : starts) {
      own.emplace_back(offset, levels, rows, uses_dictionary);
    }
  }
  return out;
}

void enter(Columns& columns, size_t row, const std::vector<Start>& given, nb::object source,
           nb::callable decompress) {
  Callbacks io(source, decompress);
  std::vector<PageStart> starts;
  for (const auto& [offset, levels, rows, uses_dictionary] : given) {
    starts.push_back({offset, levels, rows, uses_dictionary != 0});
  }
  nb::gil_scoped_release released;
  columns.enter(io, row, starts);
}

using NodeSpec = std::tuple<Kind, uint8_t, size_t>;
using Shape = std::tuple<size_t, size_t, Content, uint8_t, std::vector<uint8_t>>;

void make_columns(Columns* self, const std::vector<NodeSpec>& tree, const std::vector<Shape>& specs,
                  Chunks stored, const std::vector<size_t>& rows) {
  if (rows.empty() || stored.shape(0) != rows.size() || stored.shape(1) != specs.size()) {
    throw std::invalid_argument("each row group must have each leaf");
  }
  std::vector<Node> nodes;
  for (const auto& [kind, defined, count] : tree) nodes.push_back({kind, defined, count});
  std::vector<Leaf> leaves;
  leaves.reserve(specs.size());
  for (const auto& [width, stored_width, content, present, lists] : specs) {
    std::vector<ColumnChunk> chunks;
    for (size_t group = 0; group < rows.size(); ++group) {
      const auto& own = reinterpret_cast<const StoredChunk&>(stored(group, leaves.size(), 0));
      chunks.push_back({own.start, own.stop, own.values, static_cast<int>(own.codec), rows[group]});
    }
    leaves.emplace_back(LeafSpec{width, stored_width, content, present, lists}, std::move(chunks));
  }
  const size_t total = std::accumulate(rows.begin(), rows.end(), size_t{0});
  new (self) Columns(std::move(nodes), std::move(leaves), total);
}

using Sizes = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, bool>;

std::optional<std::vector<Sizes>> read_sizes(nb::bytes footer, Selected selected, Chunks chunks) {
  const size_t groups = chunks.shape(0), columns = chunks.shape(1);
  const auto* first = reinterpret_cast<const SelectedLeaf*>(selected.data());
  const std::vector<SelectedLeaf> leaves(first, first + selected.shape(0));
  for (const SelectedLeaf& leaf : leaves) {
    if (size_t(leaf.index) >= columns) throw std::out_of_range("no such column");
  }
  std::vector<int64_t> facts(groups * columns * kFacts, -1);
  const auto* data = reinterpret_cast<const uint8_t*>(footer.c_str());
  const size_t size = footer.size();
  nb::gil_scoped_release released;
  if (!read_footer(data, size, facts.data(), groups, columns)) return std::nullopt;
  std::vector<Sizes> sizes;
  for (size_t at = 0; at < groups * columns; at += columns) {
    auto* own = reinterpret_cast<StoredChunk*>(chunks.data()) + at;
    const GroupSizes group = measure(&facts[at * kFacts], columns, leaves, own);
    sizes.emplace_back(group.rows, group.offset, group.size, group.stored, group.least_size,
                       group.consistent);
  }
  return sizes;
}

}  // namespace

NB_MODULE(_parquet, m) {
  m.def("read_footer", read_sizes, nb::arg(), nb::arg(), nb::arg("chunks").noconvert());
  nb::enum_<Kind>(m, "Kind")
      .value("LEAF", Kind::kLeaf)
      .value("STRUCT", Kind::kStruct)
      .value("LIST", Kind::kList)
      .value("LARGE_LIST", Kind::kLargeList)
      .value("FIXED_LIST", Kind::kFixedList)
      .value("NULLS", Kind::kNulls);
  nb::enum_<Content>(m, "Content")
      .value("NUMBERS", Content::kNumbers)
      .value("BOOLEANS", Content::kBooleans)
      .value("BYTES", Content::kBytes)
      .value("TEXT", Content::kText)
      .value("DECIMALS", Content::kDecimals)
      .value("BIG_ENDIAN_DECIMALS", Content::kBigEndianDecimals)
      .value("INT96", Content::kInt96)
      .value("WORDS", Content::kWords);
  m.attr("MOST_LISTS") = kMostLists;
  m.def("can_convert", can_convert);
  nb::class_<Columns>(m, "Columns")
      .def("__init__", make_columns)
      .def("take", take, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("room").noconvert().none() = nb::none())
      .def("find_starts", find_starts)
      .def("enter", enter);
}
