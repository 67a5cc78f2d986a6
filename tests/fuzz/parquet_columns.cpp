// Input: flags, a number of rows, a number of levels, a step, a type, then a column chunk's pages.
#include "parquet/parquet_columns.h"

#include "check.h"

using namespace ringfeed::parquet;
using ringfeed::ArrowArray;

namespace {

// A value's width in Arrow and in the file. The seeds begin with the same types.
constexpr std::tuple<size_t, size_t, Content> kTypes[] = {
    {4, 4, Content::kNumbers},   {8, 8, Content::kNumbers},
    {1, 4, Content::kNumbers},   {2, 2, Content::kNumbers},
    {1, 0, Content::kBooleans},  {4, 0, Content::kText},
    {8, 0, Content::kBytes},     {16, 4, Content::kDecimals},
    {16, 8, Content::kDecimals}, {16, 9, Content::kBigEndianDecimals},
    {8, 12, Content::kInt96},    {1, 0, Content::kWords},
    {2, 4, Content::kNumbers},   {16, 16, Content::kNumbers},
    {8, 0, Content::kText},      {4, 0, Content::kBytes}};

// Every checksum matches, and inflating repeats the stored bytes. No byte past either is readable.
struct Memory : Io {
  const uint8_t* data;
  size_t length;

  static Held exact(size_t size) {
    const std::shared_ptr<uint8_t[]> bytes(new uint8_t[size]);
    return {{bytes.get(), bytes.get() + size}, bytes};
  }

  Held read(int64_t offset, size_t size) override {
    CHECK(offset >= 0 && size <= length && static_cast<size_t>(offset) <= length - size);
    const Held held = exact(size);
    std::copy_n(data + offset, size, static_cast<uint8_t*>(held.owner.get()));
    return held;
  }

  Held inflate(int, const Held& stored, size_t size) override {
    const Held held = exact(std::min<size_t>(size, 1 << 16));
    for (size_t i = 0; i < held.bytes.size(); ++i) {
      static_cast<uint8_t*>(held.owner.get())[i] = stored.bytes.begin[i % stored.bytes.size()];
    }
    return held;
  }

  bool has_crc(const Held&, uint32_t) override { return true; }
};

bool is_valid(const ArrowArray& array, size_t index) {
  CHECK(index < size_t(array.length));
  return !array.null_count ||
         static_cast<const uint8_t*>(array.buffers[0])[index / 8] >> index % 8 & 1;
}

size_t offset_at(const ArrowArray& array, size_t index, size_t width) {
  return width == 8 ? static_cast<const int64_t*>(array.buffers[1])[index]
                    : static_cast<const int32_t*>(array.buffers[1])[index];
}

void add_value(const ArrowArray& leaf, size_t index, const LeafSpec& spec, std::string& out) {
  out += is_valid(leaf, index) ? '+' : '-';
  if (spec.content == Content::kBooleans) {
    out += '0' + (static_cast<const uint8_t*>(leaf.buffers[1])[index / 8] >> index % 8 & 1);
    return;
  }
  if (spec.content == Content::kWords) {
    const size_t word = static_cast<const uint8_t*>(leaf.buffers[1])[index];
    const LeafSpec text{4, 0, Content::kText, 0, {}};
    if (is_valid(leaf, index)) add_value(*leaf.dictionary, word, text, out);
    return;
  }
  if (!spec.has_bytes()) {
    out.append(static_cast<const char*>(leaf.buffers[1]) + index * spec.width, spec.width);
    return;
  }
  const size_t start = offset_at(leaf, index, spec.width),
               stop = offset_at(leaf, index + 1, spec.width);
  const auto* const text = static_cast<const uint8_t*>(leaf.buffers[2]) + start;
  CHECK(start <= stop &&
        (spec.content != Content::kText || ringfeed::utf8::is_valid(text, stop - start)));
  out.append(text, text + stop - start);
}

void add_item(const ArrowArray& array, size_t index, const LeafSpec& spec, std::string& out) {
  if (!array.n_children) return add_value(array, index, spec, out);
  out += is_valid(array, index) ? '[' : '_';
  CHECK(offset_at(array, index, 4) <= offset_at(array, index + 1, 4));
  for (size_t item = offset_at(array, index, 4); item < offset_at(array, index + 1, 4); ++item) {
    add_item(*array.children[0], item, spec, out);
  }
}

Columns columns_of(const LeafSpec& spec, const std::vector<ColumnChunk>& chunks) {
  std::vector<Node> nodes{{Kind::kStruct, 0, 1}};
  for (const uint8_t item : spec.lists) nodes.push_back({Kind::kList, uint8_t(item - 1), 0});
  nodes.push_back({Kind::kLeaf, spec.present % 2 ? spec.present : uint8_t{0}, 128});
  return Columns(nodes, {Leaf(spec, chunks)}, chunks[0].rows * chunks.size());
}

// Each row's validity and bytes, or nothing if the kernel declines.
std::string decode(Memory& io, const LeafSpec& spec, const std::vector<ColumnChunk>& chunks,
                   size_t step, size_t lent = 0, size_t first = 0,
                   const PageStart* start = nullptr) {
  const size_t rows = chunks[0].rows * chunks.size();
  Columns columns = columns_of(spec, chunks);
  if (start) columns.enter(io, first, {*start});
  std::string found;
  for (size_t at = first; at < rows; at += step) {
    const std::unique_ptr<uint8_t[]> memory(new uint8_t[lent]);
    ringfeed::Room room(memory.get(), lent);
    ringfeed::Exported batch;
    if (!columns.take(io, std::min(step, rows - at), room, batch.array)) return {};
    const ArrowArray& column = *batch.array.children[0];
    int64_t nulls = 0;
    for (size_t row = 0; row < size_t(column.length); ++row) {
      nulls += !is_valid(column, row);
      add_item(column, row, spec, found);
    }
    CHECK(nulls == column.null_count);
  }
  return found;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 7) return 0;
  const size_t rows = 1 + ringfeed::load<uint16_t>(input + 1) % 2048, step = 1 + input[5];
  size -= 7;
  const auto pages = fuzz::exact_copy(input + 7, size);
  Memory io;
  io.data = pages.get();
  io.length = size;
  const int flags = input[0];
  const int64_t levels = ringfeed::load<uint16_t>(input + 3) % 4096;
  const ColumnChunk chunk{0, static_cast<int64_t>(size), levels, flags >> 2 & 3, rows};
  const auto [width, stored, content] = kTypes[input[6] % std::size(kTypes)];
  LeafSpec spec{width, stored, content, uint8_t(flags & 1), {}};
  for (int depth = 1; depth <= (flags >> 4 & 3); ++depth) {
    spec.lists.push_back(2 * depth);
    spec.present += 2;
  }
  const std::string whole = decode(io, spec, {chunk}, rows);
  CHECK(whole == decode(io, spec, {chunk}, step));
  CHECK(whole + whole == decode(io, spec, {chunk, chunk}, step, 64 * (step % 16)));
  std::vector<std::vector<PageStart>> starts;
  const bool has_starts = columns_of(spec, {chunk}).find_starts(io, INT64_MAX, starts);
  CHECK(has_starts || whole.empty());
  if (!has_starts) return 0;
  const PageStart& start = starts[0][step % starts[0].size()];
  const std::string rest = decode(io, spec, {chunk}, step, 0, start.rows + step % 3, &start);
  CHECK(whole.empty() ||
        (rest.size() <= whole.size() && std::equal(rest.rbegin(), rest.rend(), whole.rbegin())));
  return 0;
}
