// Copies chosen rows of several Arrow arrays, of any type, into one block.
//
// The constructor checks bounds and works out the size; `write` then moves each value once.
// Nothing outside the chosen rows is copied, but for a small dictionary that all sources share.
#pragma once

#include <limits>
#include <string_view>
#include <unordered_map>

#include "gather/bitmaps.h"
#include "gather/block.h"
#include "gather/column.h"
#include "gather/fixed_width.h"
#include "gather/rows.h"
#include "gather/single_strings.h"

namespace ringfeed {

class Gather : public BlockWriter {
 public:
  Gather(const Layout& layout, const std::vector<const ArrowArray*>& sources, Rows rows) {
    Columns used;
    std::vector<int64_t> place(sources.size(), -1);
    for (Run& run : rows.runs) {
      int64_t& index = place.at(run.source);
      if (index < 0) {
        index = used.size();
        used.push_back({sources[run.source], sources[run.source]->offset});
      }
      run.source = index;
    }
    plan(layout, used, checked(std::move(rows), used));
  }

 private:
  static constexpr int64_t kSharedDictionary = 1 << 16;
  std::deque<Rows> rows_;  // the fills refer to these

  [[noreturn]] static void corrupt() { throw std::invalid_argument("Arrow data is out of bounds"); }

  static void check_fits(int64_t value, int64_t width, bool is_signed = true) {
    const int64_t value_bits = is_signed ? 8 * width - 1 : 8 * width;
    if (width < 8 && value >= int64_t{1} << value_bits) {
      throw std::overflow_error(
          "a column of this batch outgrows its " + std::to_string(8 * width) +
          "-bit offsets or indices. Use a smaller batch_size, or a wider type in schema=, such as "
          "pa.large_binary()");
    }
  }

  const Rows& checked(Rows rows, const Columns& in) {
    for (const Run& run : rows.runs) {
      if (run.start > in[run.source].array->length - run.length) corrupt();
    }
    return rows_.emplace_back(std::move(rows));
  }

  static Columns child(const Columns& in, size_t index, bool same_rows) {
    Columns out;
    out.reserve(in.size());
    for (const Column& column : in) {
      if (int64_t(index) >= column.array->n_children) corrupt();
      const ArrowArray* array = column.array->children[index];
      out.push_back({array, array->offset + (same_rows ? column.offset : 0)});
    }
    return out;
  }

  void plan_child(const Layout& layout, const Columns& in, size_t index, Rows rows) {
    const Columns values = child(in, index, false);
    plan(layout.children[index], values, checked(std::move(rows), values));
  }

  void plan(const Layout& layout, const Columns& in, const Rows& rows) {
    switch (layout.kind) {
      case Kind::Null:
        return array(rows.count, rows.count, 0, 0);
      case Kind::Bool:
        begin(layout, in, rows, 2);
        return buffer(Bitmap(in, rows, 1).bytes);
      case Kind::Fixed:
        begin(layout, in, rows, 2);
        return fixed(in, rows, 1, layout.width);
      case Kind::Binary:
        begin(layout, in, rows, 3);
        return layout.width == 4 ? binary<int32_t>(in, rows) : binary<int64_t>(in, rows);
      case Kind::View:
        begin(layout, in, rows, 4);
        return views(in, rows);
      case Kind::List:
        begin(layout, in, rows, 2);
        return plan_child(
            layout, in, 0,
            layout.width == 4 ? offsets<int32_t>(in, rows) : offsets<int64_t>(in, rows));
      case Kind::ListView:
        begin(layout, in, rows, 3);
        return list_views(layout, in, rows);
      case Kind::FixedList: {
        begin(layout, in, rows, 1);
        if (wide_values(layout, in, rows)) return;
        Rows items;
        items.runs.reserve(rows.runs.size());
        for (const Run& run : rows.runs) {
          items.add(run.source, (in[run.source].offset + run.start) * layout.width,
                    run.length * layout.width);
        }
        return plan_child(layout, in, 0, std::move(items));
      }
      case Kind::Struct:
        begin(layout, in, rows, 1);
        return members(layout, in, rows);
      case Kind::SparseUnion:
        array(rows.count, 0, 1, layout.children.size());
        fixed(in, rows, 0, 1);
        return members(layout, in, rows);
      case Kind::DenseUnion:
        return dense_union(layout, in, rows);
      case Kind::RunEnd:
        return run_ends(layout, in, rows);
      case Kind::Dictionary:
        begin(layout, in, rows, 2);
        return dictionary(layout, in, rows);
    }
  }

  // An array's header and validity.
  void begin(const Layout& layout, const Columns& in, const Rows& rows, int buffers) {
    std::vector<uint8_t> valid;
    int64_t nulls = 0;
    if (std::any_of(in.begin(), in.end(), [](const Column& c) { return c.has_nulls(); })) {
      Bitmap bitmap(in, rows, 0);
      nulls = rows.count - bitmap.ones;
      valid = std::move(bitmap.bytes);
    }
    const bool encoded = layout.kind == Kind::Dictionary;
    array(rows.count, nulls, buffers, encoded ? 0 : layout.children.size(), encoded);
    if (nulls) {
      buffer(std::move(valid), false);
    } else {
      no_buffer();
    }
  }

  void members(const Layout& layout, const Columns& in, const Rows& rows) {
    for (size_t i = 0; i < layout.children.size(); ++i) {
      plan(layout.children[i], child(in, i, true), rows);
    }
  }

  // Plans a buffer of the rows' values, which have `width` bytes each.
  void copy_later(Bases bases, const Rows& rows, int64_t width) {
    buffer(rows.count * width, [&rows, width, from = std::move(bases)](uint8_t* out) {
      fixed_width::copy(from, rows, width, out);
    });
  }

  void fixed(const Columns& in, const Rows& rows, int index, int64_t width) {
    Bases bases;
    bases.reserve(in.size());
    for (const Column& c : in) bases.push_back(c.buffer<uint8_t>(index) + c.offset * width);
    copy_later(std::move(bases), rows, width);
  }

  // Lists of one size, of numbers with no null, move as if each were one wide number.
  bool wide_values(const Layout& layout, const Columns& in, const Rows& rows) {
    if (layout.children[0].kind != Kind::Fixed) return false;
    const Columns items = child(in, 0, false);
    const int64_t size = layout.width, width = layout.children[0].width;
    Bases bases;
    for (size_t s = 0; s < in.size(); ++s) {
      const Column &list = in[s], &item = items[s];
      const int64_t lists = list.array->offset + list.array->length;
      if (item.has_nulls() || lists * size > item.array->length) return false;
      bases.push_back(item.buffer<uint8_t>(1) + (item.offset + list.offset * size) * width);
    }
    array(rows.count * size, 0, 2, 0);
    no_buffer();
    copy_later(std::move(bases), rows, size * width);
    return true;
  }

  // Plans the offsets of a list or binary array, and gives the items that they cover.
  template <class T>
  Rows offsets(const Columns& in, const Rows& rows) {
    Rows items;
    items.runs.reserve(rows.runs.size());
    for (const Run& run : rows.runs) {
      const T* at = in[run.source].buffer<T>(1) + in[run.source].offset + run.start;
      if (at[0] < 0 || at[run.length] < at[0]) corrupt();
      items.add(run.source, at[0], at[run.length] - at[0]);
    }
    check_fits(items.count, sizeof(T));
    buffer((rows.count + 1) * sizeof(T), [&rows, in](uint8_t* bytes) {
      using U = std::make_unsigned_t<T>;
      U* out = reinterpret_cast<U*>(bytes);
      *out = 0;
      for (const Run& run : rows.runs) {
        const U* at = in[run.source].buffer<U>(1) + in[run.source].offset + run.start;
        const U shift = *out - at[0];
        for (size_t i = 1; i <= run.length; ++i) out[i] = at[i] + shift;
        out += run.length;
      }
    });
    return items;
  }

  template <class T>
  void binary(const Columns& in, const Rows& rows) {
    if (rows.count && rows.all_single()) return single_strings<T>(in, rows);
    const Rows& bytes = rows_.emplace_back(offsets<T>(in, rows));
    for (const Run& run : bytes.runs) {
      const ArrowArray& a = *in[run.source].array;
      if (run.start + run.length > in[run.source].buffer<T>(1)[a.offset + a.length]) corrupt();
    }
    Columns data = in;
    for (Column& column : data) column.offset = 0;
    fixed(data, bytes, 2, 1);
  }

  // A shuffle's strings, each a run of its own, for which a list of runs would outweigh the text.
  template <class T>
  void single_strings(const Columns& in, const Rows& rows) {
    const Strings<T> strings(in, rows);
    const int64_t size = strings.size();
    if (size < 0) corrupt();
    check_fits(size, sizeof(T));
    buffer((rows.count + 1) * sizeof(T),
           [strings](uint8_t* out) { strings.write_offsets(reinterpret_cast<T*>(out)); });
    buffer(size, [strings, size](uint8_t* out) { strings.write_bytes(out, size); });
  }

  void views(const Columns& in, const Rows& rows) {
    struct View {
      int32_t length, prefix, buffer, start;  // up to 12 bytes are held in the last three
    };
    std::vector<View> out;
    std::vector<std::string_view> texts;
    int64_t size = 0;
    rows.each_row([&](uint32_t s, int64_t row) {
      const Column& c = in[s];
      View view = c.valid(row) ? c.buffer<View>(1)[c.offset + row] : View{};
      if (view.length > 12) {
        const int64_t last = c.array->n_buffers - 1;  // holds the sizes of the data buffers
        if (view.buffer < 0 || view.buffer >= last - 2 || view.start < 0 ||
            int64_t{view.start} + view.length > c.buffer<int64_t>(last)[view.buffer]) {
          corrupt();
        }
        texts.emplace_back(c.buffer<char>(2 + view.buffer) + view.start, view.length);
        view.buffer = 0;
        view.start = size;
        size += view.length;
        check_fits(size, 4);
      }
      out.push_back(view);
    });
    buffer(std::move(out));
    buffer(size, [t = std::move(texts)](uint8_t* to) {
      for (std::string_view text : t) to = std::copy(text.begin(), text.end(), to);
    });
    buffer(std::vector<int64_t>{size});
  }

  void integers(std::vector<int64_t> values, int64_t width) {
    const int64_t size = values.size() * width;
    buffer(size, [width, v = std::move(values)](uint8_t* out) {
      for (int64_t value : v) {
        std::memcpy(out, &value, width);  // little-endian
        out += width;
      }
    });
  }

  void list_views(const Layout& layout, const Columns& in, const Rows& rows) {
    Rows items;
    std::vector<int64_t> starts, sizes;
    rows.each_row([&](uint32_t s, int64_t row) {
      starts.push_back(items.count);
      sizes.push_back(in[s].valid(row) ? in[s].integer(2, layout.width, row) : 0);
      if (sizes.back()) items.add(s, in[s].integer(1, layout.width, row), sizes.back());
    });
    check_fits(items.count, layout.width);
    integers(std::move(starts), layout.width);
    integers(std::move(sizes), layout.width);
    plan_child(layout, in, 0, std::move(items));
  }

  void dense_union(const Layout& layout, const Columns& in, const Rows& rows) {
    std::vector<Rows> items(layout.children.size());
    std::vector<int32_t> places;
    rows.each_row([&](uint32_t s, int64_t row) {
      const auto code =
          std::find(layout.codes.begin(), layout.codes.end(), in[s].integer(0, 1, row));
      Rows& member = items.at(code - layout.codes.begin());
      places.push_back(member.count);
      member.add(s, in[s].integer(1, 4, row), 1);
    });
    array(rows.count, 0, 2, items.size());
    fixed(in, rows, 0, 1);
    buffer(std::move(places));
    for (size_t i = 0; i < items.size(); ++i) plan_child(layout, in, i, std::move(items[i]));
  }

  void run_ends(const Layout& layout, const Columns& in, const Rows& rows) {
    const Columns ends = child(in, 0, false);
    const int64_t width = layout.children[0].width;
    check_fits(rows.count, width);
    Rows values;
    std::vector<int64_t> out;
    int64_t done = 0;
    rows.each_row([&](uint32_t s, int64_t row) {
      int64_t low = 0, high = ends[s].array->length;
      while (low < high) {
        const int64_t middle = (low + high) / 2;
        if (ends[s].integer(1, width, middle) > in[s].offset + row) {
          high = middle;
        } else {
          low = middle + 1;
        }
      }
      if (out.empty() || values.runs.back().source != s || values.runs.back().start != low) {
        values.add(s, low, 1);
        out.emplace_back();
      }
      out.back() = ++done;
    });
    array(rows.count, 0, 0, 2);
    array(out.size(), 0, 2, 0);
    no_buffer();
    integers(std::move(out), width);
    plan_child(layout, in, 1, std::move(values));
  }

  // The bytes of a flat value, by which dictionaries are compared. Null has a null data pointer.
  static std::string_view entry(const Layout& layout, const Column& c, int64_t row) {
    if (!c.valid(row)) return {};
    int64_t start = (c.offset + row) * layout.width, size = layout.width;
    if (layout.kind == Kind::Binary) {
      start = c.integer(1, layout.width, row);
      const int64_t stop = c.integer(1, layout.width, row + 1);
      if (start < 0 || stop < start || stop > c.integer(1, layout.width, c.array->length))
        corrupt();
      size = stop - start;
    }
    return size ? std::string_view(c.buffer<char>(c.array->n_buffers - 1) + start, size) : "";
  }

  static bool same_entries(const Layout& layout, const Column& a, const Column& b) {
    if (a.array->length != b.array->length) return false;
    for (int64_t row = 0; row < a.array->length; ++row) {
      if (a.valid(row) != b.valid(row) || entry(layout, a, row) != entry(layout, b, row)) {
        return false;
      }
    }
    return true;
  }

  // A small dictionary that all sources share is kept, indices and all. Otherwise the block gets
  // one of the entries that it uses, in their sources' order.
  void dictionary(const Layout& layout, const Columns& in, const Rows& rows) {
    const Layout& type = layout.children[0];
    const bool flat = type.kind == Kind::Fixed || type.kind == Kind::Binary;
    Columns words;
    for (const Column& c : in) words.push_back({c.array->dictionary, c.array->dictionary->offset});
    bool shared = !in.empty() && words[0].array->length <= kSharedDictionary;
    for (size_t s = 1; shared && s < in.size(); ++s) {
      shared = flat && same_entries(type, words[0], words[s]);
    }

    Rows entries;
    if (shared) {
      fixed(in, rows, 1, layout.width);
      entries.add(0, 0, words[0].array->length);
      return plan(type, words, checked(std::move(entries), words));
    }
    // The sources' entries are numbered as one, with a bit for each that is used.
    std::vector<int64_t> firsts{0}, indices;
    for (const Column& own : words) firsts.push_back(firsts.back() + own.array->length);
    std::vector<uint64_t> used(firsts.back() / 64 + 1);
    rows.each_row([&](uint32_t s, int64_t row) {
      if (!in[s].valid(row)) return indices.push_back(-1);
      const int64_t own = in[s].integer(1, layout.width, row, layout.is_signed);
      if (own < 0 || own >= words[s].array->length) corrupt();
      const int64_t number = indices.emplace_back(firsts[s] + own);
      used[number / 64] |= uint64_t{1} << number % 64;
    });
    std::vector<int64_t> used_before, renumbered;
    std::unordered_map<std::string_view, int64_t> seen;
    for (size_t word = 0, s = 0; word < used.size(); ++word) {
      used_before.push_back(renumbered.size());
      for (uint64_t bits = used[word]; bits; bits &= bits - 1) {
        const int64_t number = 64 * word + __builtin_ctzll(bits);
        while (number >= firsts[s + 1]) ++s;
        const int64_t row = number - firsts[s];
        int64_t& index = renumbered.emplace_back(entries.count);
        if (flat && words[s].valid(row)) {
          index = seen.try_emplace(entry(type, words[s], row), index).first->second;
        }
        if (index == entries.count) entries.add(s, row, 1);
      }
    }
    check_fits(entries.count - 1, layout.width, layout.is_signed);
    for (int64_t& index : indices) {
      if (index < 0) {
        index = 0;
        continue;
      }
      const uint64_t lower = used[index / 64] & ((uint64_t{1} << index % 64) - 1);
      index = renumbered[used_before[index / 64] + __builtin_popcountll(lower)];
    }
    integers(std::move(indices), layout.width);
    plan(type, words, checked(std::move(entries), words));
  }
};

}  // namespace ringfeed
