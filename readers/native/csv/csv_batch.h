// A frame of CSV as Arrow buffers.
#pragma once

#include <cstdlib>
#include <memory>

#include "common/flat_batch.h"
#include "csv/csv_tiles.h"
#include "csv/csv_values.h"

namespace ringfeed::csv {

enum class Kind {
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat32,
  kFloat64,
  kBool,
  kString,
  kBinary,
  kUncast,    // a string for Arrow to cast, null where a number would be
  kRowStart,  // uint32: the row's offset in the frame
};

struct Column {
  size_t cell;
  Kind kind;
  bool declared;  // by the user, so that 007 is 7, and 1 is true
};

struct Plan {
  Dialect dialect;
  Spelling spelling;
  std::vector<std::string> text_nulls;  // those of the null values that hold in text columns too
  size_t width = 1;
  std::vector<Column> columns;
  bool vectors = utf8::usable(utf8::Simd::kAvx2) != utf8::Simd::kPortable;
  bool refuses_empty_rows = false;
};

inline bool is_text(Kind kind) { return kind >= Kind::kString && kind <= Kind::kUncast; }

struct Batch : FlatBatch {
  std::vector<Fault> faults;  // one for each row that is left out, in order
};

class Decoder {
 public:
  // Without `skip`, the batch ends soon after its first fault.
  static Batch decode(const Plan& plan, Text data, bool skip) {
    Decoder decoder(plan, data);
    auto& faults = decoder.batch_.faults;
    while ((skip || faults.empty()) && decoder.tile_.next(faults)) decoder.add_tile();
    std::sort(faults.begin(), faults.end(), [](auto& a, auto& b) { return a.row < b.row; });
    return std::move(decoder.batch_);
  }

 private:
  Decoder(const Plan& plan, Text data)
      : plan_(plan), tile_(data, plan.width, plan.dialect, plan.vectors) {
    for (const std::string& word : plan.spelling.null_values) {
      numeric_nulls_ |= Number(word, plan.spelling.decimal).form != Number::kNone;
    }
    const size_t most =
        1 + std::min(lines::count(bytes(data), data.size(), '\n', utf8::Simd::kAvx512),
                     data.size() / plan.width);
    constexpr auto aligned = FlatBatch::aligned;
    const auto value_bytes = [&](Kind kind) {
      static constexpr size_t kBits[] = {8, 16, 32, 64, 8, 16, 32, 64, 32, 64, 1, 32, 32, 32, 32};
      return aligned((most + 8) * kBits[static_cast<int>(kind)] / 8);
    };
    const size_t bitmap = aligned(most / 8 + 1);
    size_t size = 0;
    for (const Column& column : plan.columns) size += bitmap + value_bytes(column.kind);
    uint8_t* at = batch_.allocate(size);
    for (const Column& column : plan.columns) {
      Buffers& out = batch_.columns.emplace_back();
      out.validity = at;
      out.values = at + bitmap;
      std::memset(out.validity, 0xFF, bitmap);
      std::memset(out.values, 0, column.kind == Kind::kBool ? bitmap : 4);
      if (is_text(column.kind)) reserve(out, 0);
      at += bitmap + value_bytes(column.kind);
    }
  }

  // Rows with a fault are found by a first try, and the tile is then written again without them.
  void add_tile() {
    tile_is_utf8_ = -1;
    for (size_t row = 0; tile_.may_have_empty && row < tile_.rows; ++row) {
      if (plan_.refuses_empty_rows && tile_.is_empty(row)) refuse(Fault::kEmptyRow, row, {});
    }
    fill();
    if (!dropped_.empty()) {
      for (Buffers& out : batch_.columns) {
        for (size_t row = batch_.rows; row < batch_.rows + tile_.rows; ++row) {
          const bool valid = out.validity[row / 8] >> row % 8 & 1;
          if (!valid) --out.nulls;
          set_bit(out.validity, row, true);
        }
      }
      tile_.drop(dropped_);
      dropped_.clear();
      fill();
    }
    batch_.rows += tile_.rows;
  }

  void fill() {
    for (index_ = 0; index_ < plan_.columns.size(); ++index_) {
      const Column& column = plan_.columns[index_];
      Buffers& out = batch_.columns[index_];
      switch (column.kind) {
        case Kind::kInt8:
          fill_numbers<int8_t>(column, out);
          break;
        case Kind::kInt16:
          fill_numbers<int16_t>(column, out);
          break;
        case Kind::kInt32:
          fill_numbers<int32_t>(column, out);
          break;
        case Kind::kInt64:
          fill_numbers<int64_t>(column, out);
          break;
        case Kind::kUint8:
          fill_numbers<uint8_t>(column, out);
          break;
        case Kind::kUint16:
          fill_numbers<uint16_t>(column, out);
          break;
        case Kind::kUint32:
          fill_numbers<uint32_t>(column, out);
          break;
        case Kind::kUint64:
          fill_numbers<uint64_t>(column, out);
          break;
        case Kind::kFloat32:
          fill_numbers<float>(column, out);
          break;
        case Kind::kFloat64:
          fill_numbers<double>(column, out);
          break;
        case Kind::kBool:
          fill_bools(column, out);
          break;
        case Kind::kRowStart:
          for (size_t row = 0; row < tile_.rows; ++row) room<uint32_t>(out)[row] = tile_.start(row);
          break;
        default:
          fill_text(column, out);
      }
    }
  }

  template <class T>
  void fill_numbers(const Column& column, Buffers& out) {
#if defined(__x86_64__)
    if (plan_.vectors && !numeric_nulls_) return fill_numbers_avx2<T>(column, out);
#endif
    for (size_t row = 0; row < tile_.rows; ++row) add_number<T>(column, out, row);
  }

#if defined(__x86_64__)
  template <class T>
  __attribute__((target("avx2,bmi"))) void fill_numbers_avx2(const Column& column, Buffers& out) {
    const char* const data = tile_.data.data();
    const size_t rows = tile_.rows, stride = tile_.stride;
    const uint32_t* const bounds = tile_.bounds(0, column.cell);
    T* const values = room<T>(out);
    constexpr bool kReal = std::is_floating_point_v<T>;
    using Whole = std::conditional_t<kReal, int32_t, T>;
    const __m256i too_high = _mm256_set1_epi64x(~uint64_t{std::numeric_limits<Whole>::max()});
    size_t row = 0;
    // Four at a time, until signs, fractions or empty cells prove too common for that to pay.
    for (size_t misses = bounds[1] < 16 ? 3 : 0; misses < 3 && row + 4 <= rows; row += 4) {
      __m256i four;
      if (!read_four_avx2(data, bounds + row * stride, stride, four) ||
          (sizeof(Whole) < 8 && !_mm256_testz_si256(four, too_high))) {
        add_numbers_avx2<T>(column, out, row, row + 4);
        ++misses;
      } else if constexpr (kReal) {
        const __m256i low =
            _mm256_permutevar8x32_epi32(four, _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0));
        if constexpr (sizeof(T) == 4) {
          _mm_storeu_ps(values + row, _mm_cvtepi32_ps(_mm256_castsi256_si128(low)));
        } else {
          _mm256_storeu_pd(values + row, _mm256_cvtepi32_pd(_mm256_castsi256_si128(low)));
        }
      } else if constexpr (sizeof(T) == 8) {
        __builtin_prefetch(values + row + 64, 1);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(values + row), four);
      } else {
        for (size_t i = 0; i < 4; ++i) values[row + i] = static_cast<T>(four[i]);
      }
    }
    if (row < rows) add_numbers_avx2<T>(column, out, row, rows);
  }

  template <class T>
  __attribute__((target("avx2,bmi"), noinline)) void add_numbers_avx2(const Column& column,
                                                                      Buffers& out, size_t row,
                                                                      size_t stop) {
    const char* const data = tile_.data.data();
    const size_t stride = tile_.stride;
    const uint32_t* const bounds = tile_.bounds(0, column.cell);
    T* const values = room<T>(out);
    for (; row < stop; ++row) {
      const uint32_t begin = bounds[row * stride] + 1, end = bounds[row * stride + 1];
      if (const uint32_t size = end - begin; __builtin_expect(size - 1 < 16 && end >= 16, 1)) {
        // Signs are unpredictable, so this is a count of 0 or 1, which needs no branch.
        const uint64_t minus = std::is_signed_v<T> && data[begin] == '-' && size > 1;
        if constexpr (std::is_floating_point_v<T>) {
          if (T value; read_real_avx2(data + end, size - minus, plan_.spelling.decimal, value)) {
            values[row] = minus ? -value : value;
            continue;
          }
        } else {
          uint64_t value;
          // A number with a leading zero is under the least that has so many digits.
          const bool digits = read_digits_avx2(load_before(data + end), size - minus, value);
          const bool fits = sizeof(T) == 8 || value <= uint64_t{std::numeric_limits<T>::max()};
          if (__builtin_expect(digits && value >= kLeastOfLength[size - minus] && fits, 1)) {
            values[row] = static_cast<T>((value ^ -minus) + minus);  // negated if `minus` is 1
            continue;
          }
        }
      } else if (!size) {
        values[row] = 0;
        set_null(out, row);
        continue;
      }
      add_number<T>(column, out, row);
    }
  }
#endif

  template <class T>
  __attribute__((noinline)) void add_number(const Column& column, Buffers& out, size_t row) {
    const Text cell = trimmed(tile_.cell(row, column.cell));
    const Spelling& spelling = plan_.spelling;
    T& value = room<T>(out)[row];
    if (!(numeric_nulls_ && spelling.is_null(cell))) {
      const Number number(ungrouped(cell, spelling.thousands, scratch_), spelling.decimal);
      const bool rounded = std::is_floating_point_v<T> && number.form == Number::kWhole &&
                           !number.digits_fit_double();
      const bool allowed = column.declared || !(number.id_like || rounded);
      if (allowed && number.to(value, spelling.decimal)) return;
    }
    value = 0;
    if (is_missing(cell)) {
      set_null(out, row);
    } else {
      refuse(Fault::kMisfit, row, cell);
    }
  }

  void fill_bools(const Column& column, Buffers& out) {
    for (size_t row = 0; row < tile_.rows; ++row) {
      const Text cell = trimmed(tile_.cell(row, column.cell));
      const bool bit = column.declared && (cell == "0" || cell == "1");
      const int value = bit ? cell[0] - '0' : to_bool(cell);
      set_bit(out.values, batch_.rows + row, value > 0);
      if (is_missing(cell)) {
        set_null(out, row);
      } else if (value < 0) {
        refuse(Fault::kMisfit, row, cell);
      }
    }
  }

  void fill_text(const Column& column, Buffers& out) {
    int32_t* const offsets = room<int32_t>(out);
    size_t size = offsets[0], most = size;
    for (size_t row = 0; row < tile_.rows; ++row) most += tile_.raw(row, column.cell).size();
    reserve(out, most);
    if (column.kind != Kind::kBinary && tile_is_utf8_ < 0) {
      tile_is_utf8_ = utf8::is_valid(bytes(tile_.text), tile_.text.size());
    }
    const bool check = column.kind != Kind::kBinary && !tile_is_utf8_;
    const bool uncast = column.kind == Kind::kUncast, null_text = !plan_.text_nulls.empty();
    uint8_t* const text = out.text.get();
    const char* const end = tile_.data.data() + tile_.data.size();
    for (size_t row = 0, rows = tile_.rows; row < rows; ++row) {
      if (!(uncast || null_text || check || plan_.dialect.skip_spaces)) {
        row = copy_short_cells(column, out, row);
        size = offsets[row];
        if (row == rows) break;
      }
      Text cell = tile_.raw(row, column.cell);
      bool padded = static_cast<size_t>(end - cell.data()) >= kShort;
      if (!cell.empty() && static_cast<uint8_t>(cell[0]) == plan_.dialect.quote) {
        cell = tile_.cell(row, column.cell);
        padded = false;
      }
      if (uncast) {
        cell = trimmed(cell);
        padded = false;
      }
      if (uncast ? is_missing(cell) : null_text && is_among(cell, plan_.text_nulls)) {
        set_null(out, row);
      } else if (check && !utf8::is_valid(bytes(cell), cell.size())) {
        refuse(Fault::kNotUtf8, row, cell);
      } else {
        if (padded && cell.size() <= kShort) {
          std::memcpy(text + size, cell.data(), kShort);
        } else {
          std::memcpy(text + size, cell.data(), cell.size());
        }
        size += cell.size();
      }
      offsets[row + 1] = static_cast<int32_t>(size);
    }
  }

  // The usual cells, from `row` on, with no branch on their lengths. Gives the row that ends them.
  size_t copy_short_cells(const Column& column, Buffers& out, size_t row) const {
    int32_t* const offsets = room<int32_t>(out);
    uint8_t* const text = out.text.get();
    const uint8_t* const data = bytes(tile_.data);
    const size_t rows = tile_.rows, stride = tile_.stride, readable = tile_.data.size();
    const uint32_t* const bounds = tile_.bounds(0, column.cell);
    const int quote = plan_.dialect.quote;
    for (int32_t size = offsets[row]; row < rows; offsets[++row] = size) {
      const uint32_t begin = bounds[row * stride] + 1, length = bounds[row * stride + 1] - begin;
      if (length > kShort || begin + kShort > readable || data[begin] == quote) break;
      std::memcpy(text + size, data + begin, kShort);
      size += length;
    }
    return row;
  }

  // Growth aims at the size that the rows so far predict for the whole frame.
  void reserve(Buffers& out, size_t size) {
    if (size + kShort <= out.text_capacity) return;
    const size_t total = tile_.data.size();
    const size_t done = size ? tile_.text.data() + tile_.text.size() - tile_.data.data() : 1;
    out.text_capacity = std::min(total, size * total / done * 5 / 4) + kShort;
    void* const grown = std::realloc(out.text.get(), out.text_capacity);
    if (!grown) throw std::bad_alloc();
    static_cast<void>(out.text.release());
    out.text.reset(static_cast<uint8_t*>(grown));
  }

  template <class T>
  T* room(Buffers& out) const {
    return reinterpret_cast<T*>(out.values) + batch_.rows;
  }

  bool is_missing(Text cell) const { return cell.empty() || plan_.spelling.is_null(cell); }

  static void set_bit(uint8_t* bits, size_t at, bool value) {
    bits[at / 8] = (bits[at / 8] & ~(1 << at % 8)) | value << at % 8;
  }

  void set_null(Buffers& out, size_t row) {
    set_bit(out.validity, batch_.rows + row, false);
    ++out.nulls;
  }

  void refuse(Fault::Cause cause, size_t row, Text cell) {
    dropped_.resize(tile_.rows);
    if (dropped_[row]) return;
    dropped_[row] = true;
    if (!utf8::is_valid(bytes(cell), cell.size())) cause = Fault::kNotUtf8;
    batch_.faults.push_back({cause, tile_.start(row), index_, std::string(cell.substr(0, 200))});
  }

  static constexpr size_t kShort = 32;  // a cell up to this long is copied with what follows it

  const Plan& plan_;
  Tile tile_;
  Batch batch_;
  size_t index_ = 0;           // of the column being filled
  std::vector<bool> dropped_;  // by row of the tile; empty if none is
  int tile_is_utf8_ = -1;      // until a column asks
  bool numeric_nulls_ = false;
  std::string scratch_;
};

}  // namespace ringfeed::csv
