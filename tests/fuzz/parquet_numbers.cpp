// Input: flags, a number of rows, a step, then the pages of a column chunk.
#include "parquet/parquet_numbers.h"

#include "check.h"

using namespace ringfeed::parquet;

namespace {

// Every checksum matches, and inflating repeats the stored bytes.
struct Memory : Io {
  const uint8_t* data;
  size_t length;

  bool read(int64_t offset, uint8_t* out, size_t size) override {
    CHECK(offset >= 0 && size <= length && static_cast<size_t>(offset) <= length - size);
    std::copy_n(data + offset, size, out);
    return true;
  }

  bool inflate(int, const uint8_t* in, size_t stored, uint8_t* out, size_t size) override {
    if (size > 1 << 16) return false;
    for (size_t i = 0; i < size; ++i) out[i] = in[i % stored];
    return true;
  }

  bool has_crc(const uint8_t*, size_t, uint32_t) override { return true; }
};

// Each row's validity and bytes, or nothing if the kernel declines.
std::vector<uint8_t> decode(Memory& io, const ColumnSpec& spec, size_t rows, size_t step) {
  Numbers numbers({spec}, rows);
  std::vector<uint8_t> found;
  const size_t width = spec.wide ? 8 : 4;
  for (size_t at = 0; at < rows; at += step) {
    const auto batch = numbers.take(io, std::min(step, rows - at));
    if (!batch) return {};
    const ringfeed::Buffers& column = batch->columns[0];
    size_t nulls = 0;
    for (size_t row = 0; row < batch->rows; ++row) {
      const bool valid = !column.nulls || column.validity[row / 8] >> row % 8 & 1;
      if (!valid) ++nulls;
      found.push_back(valid);
      found.insert(found.end(), column.values + row * width, column.values + (row + 1) * width);
    }
    CHECK(nulls == column.nulls);
  }
  return found;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  if (size < 4) return 0;
  const size_t rows = 1 + (input[1] | input[2] << 8) % 2048, step = 1 + input[3];
  size -= 4;
  const auto pages = fuzz::exact_copy(input + 4, size);
  Memory io;
  io.data = pages.get();
  io.length = size;
  const int flags = input[0];
  const bool wide = flags & 1, optional = flags & 2;
  const ColumnSpec spec{0, static_cast<int64_t>(size), flags >> 2 & 3, wide, optional};
  CHECK(decode(io, spec, rows, rows) == decode(io, spec, rows, step));
  return 0;
}
