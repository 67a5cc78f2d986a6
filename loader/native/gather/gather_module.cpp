#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "gather/gather.h"
#include "gather/order.h"

namespace nb = nanobind;
using namespace ringfeed;

namespace {

using Block = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Indices = nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

struct CArray {
  ArrowArray array{};

  CArray() = default;
  CArray(const CArray&) = delete;
  ~CArray() {
    if (array.release) array.release(&array);
  }
};

// Arrow releases this with the last view of any buffer, on whichever thread drops it.
struct Held {
  BlockReader reader;
  nb::object owner;

  static void release(ArrowArray* array) {
    array->release = nullptr;
    if (!nb::is_alive()) return;
    nb::gil_scoped_acquire gil;
    delete static_cast<Held*>(array->private_data);
  }
};

CArray* unpack(nb::object owner, uintptr_t address, int64_t size) {
  auto out = std::make_unique<CArray>();
  auto* held = new Held{{reinterpret_cast<const uint8_t*>(address), size}, std::move(owner)};
  out->array = *held->reader.root;
  out->array.private_data = held;
  out->array.release = Held::release;
  return out.release();
}

}  // namespace

NB_MODULE(_gather, m) {
  nb::set_leak_warnings(false);  // batches may outlive the module at exit

  nb::class_<CArray>(m, "CArray")
      .def(nb::init<>())
      .def_prop_ro("address", [](CArray& c) { return reinterpret_cast<uintptr_t>(&c.array); })
      .def_prop_ro("rows", [](CArray& c) { return c.array.length; });
  m.def("unpack", unpack, nb::rv_policy::take_ownership);

  nb::class_<Layout>(m, "Layout")
      .def("__init__",
           [](Layout* self, nb::capsule schema) {
             new (self) Layout(*static_cast<ArrowSchema*>(schema.data("arrow_schema")));
           })
      .def_prop_ro("has_dictionary", &Layout::has_dictionary)
      .def_prop_ro("header_size", &BlockAround::header_size);

  m.def("write_around", [](const Layout& layout, const CArray& batch, Block block) {
    if (!batch.array.release) throw std::invalid_argument("an array was released");
    int64_t size = block.size();
    if (size < BlockAround::header_size(layout)) return int64_t{0};
    return BlockAround::write(layout, batch.array, block.data(), size) ? size : 0;
  });

  nb::class_<Rows>(m, "Rows")
      .def(nb::init<>())
      .def("__len__", [](Rows& rows) { return rows.count; })
      .def("add", &Rows::add)
      .def(
          "add_each",
          [](Rows& rows, uint32_t source, Indices chosen) {
            for (size_t at = 0; at < chosen.size();) {
              size_t end = at + 1;
              while (end < chosen.size() && chosen(end) == chosen(end - 1) + 1) ++end;
              rows.add(source, chosen(at), end - at);
              at = end;
            }
          },
          NoGil())
      .def(
          "add_chosen",
          [](Rows& rows, uint32_t first, const std::vector<int64_t>& lengths, Indices chosen) {
            rows.add_chosen(first, lengths, chosen.data(), chosen.size());
          },
          NoGil())
      .def("add_interleaved", &Rows::add_interleaved, NoGil())
      .def("shuffle", &Rows::shuffle, NoGil())
      .def("keep", &Rows::keep);

  nb::class_<Gather>(m, "Gather")
      .def(
          "__init__",
          [](Gather* self, const Layout& layout, const std::vector<CArray*>& sources, Rows& rows) {
            std::vector<const ArrowArray*> arrays;
            for (const CArray* source : sources) {
              if (!source->array.release) throw std::invalid_argument("an array was released");
              arrays.push_back(&source->array);
            }
            nb::gil_scoped_release no_gil;
            new (self) Gather(layout, arrays, std::exchange(rows, {}));
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("size", [](Gather& gather) { return gather.size(); })
      .def_prop_ro("weight", [](Gather& gather) { return gather.weight(); })
      .def("write", [](Gather& gather, Block block) {
        if (int64_t(block.size()) < gather.size()) {
          throw std::out_of_range("the block is too small");
        }
        nb::gil_scoped_release no_gil;
        gather.write(block.data());
      });

  m.def("permute", [](uint64_t seed, int64_t size, Indices indices) {
    nb::gil_scoped_release no_gil;
    for (int64_t *at = indices.data(), *end = at + indices.size(); at < end; ++at) {
      if (*at < 0 || *at >= size) throw std::out_of_range("index past the permutation");
    }
    permute(seed, size, indices.data(), indices.size());
  });
}
