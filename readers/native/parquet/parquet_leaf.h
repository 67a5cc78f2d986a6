// One stored column, which lies in up to three lists. Its levels say where the rows and nulls are.
// A *slot* is a place in its Arrow array: a value or a null, but no list that is empty or absent.
#pragma once

#include <optional>

#include "common/room.h"
#include "parquet/parquet_nulls.h"
#include "parquet/parquet_values.h"
#include "parquet/parquet_words.h"

namespace ringfeed::parquet {

constexpr size_t kMostLists = 3;

struct LeafSpec {
  size_t width;   // of a number as Arrow has it, or of an offset into the text. A boolean's is 1
  size_t stored;  // the width of a number in the file, or 0
  Content content;
  uint8_t present;  // the definition level of a value that isn't null
  // And the least of an item of each list that it lies in, outermost first.
  std::vector<uint8_t> lists;

  bool in_list() const { return !lists.empty(); }
  bool has_bytes() const { return content == Content::kBytes || content == Content::kText; }
};

// Where one row group keeps a leaf.
struct ColumnChunk {
  int64_t start, stop;
  int64_t levels;  // that its pages hold in all
  int codec;
  size_t rows;
};

// The lists at one depth: each one's first item as int32, then their end, and each one's level.
struct Lists {
  Buffer starts, levels;
};

// Some rows of a leaf. An array of levels is left empty for as long as all would be `present`.
struct Taken {
  size_t slots = 0;
  bool are_booleans = false;  // a byte for each
  Buffer values, text;
  Buffer slot_levels;
  std::optional<Words> words;
  size_t groups_with_words = 0;  // the row groups that were open when words were last added
  Lists lists[kMostLists];
  size_t depth = 0;  // of the list that the last level began an item of
};

// A data page whose first level starts a row, with the levels and the rows that come before it.
struct PageStart {
  int64_t offset, levels, rows;
  bool uses_dictionary;
};

class Leaf {
 public:
  // It reads one or more row groups as if they were one.
  Leaf(const LeafSpec& spec, std::vector<ColumnChunk> chunks)
      : spec_(spec), chunks_(std::move(chunks)), pages_(0, 0, 0), values_(spec.content, 0) {
    open_next();
  }

  const LeafSpec& spec() const { return spec_; }
  bool has_ended() const { return !unread_ && !left_ && opened_ == chunks_.size(); }

  bool take(Io& io, size_t rows, Taken& out, Room& room) {
    out.are_booleans = spec_.content == Content::kBooleans;
    if (spec_.content == Content::kWords) out.words.emplace();
    // The last rows tell how large the buffers will get, which spares copying them as they grow.
    const size_t known = (rows + 1) * spec_.width;
    const size_t values = spec_.in_list() ? last_values_ + last_values_ / 8 : known;
    if (spec_.has_bytes()) {
      if (spec_.in_list() || !room.lend(out.values, known)) out.values.room(values);
      if (!room.lend(out.text)) out.text.room(last_text_ + last_text_ / 8);
      std::memset(out.values.extend<uint8_t>(spec_.width), 0, spec_.width);
    } else if (out.are_booleans || !room.lend(out.values)) {
      out.values.room(values);
    }
    if (!(spec_.in_list() ? take_lists(io, rows, out) : take_flat(io, rows, out))) return false;
    room.keep(spec_.has_bytes() ? out.text : out.values);
    taken_ += rows;
    if (taken_ > opened_rows_ || (taken_ == opened_rows_ && (unread_ || left_))) return false;
    if (out.slot_levels.size) fill_present(out.slot_levels, out.slots);
    if (out.lists[0].levels.size) fill_present(out.lists[0].levels, rows);
    last_values_ = out.values.size;
    last_text_ = out.text.size;
    if (has_ended()) {  // the next leaf can then use the same memory, which is in the cache
      page_ = {};
      values_ = {spec_.content, 0};
    }
    return true;
  }

  // Goes over all the pages, in place of taking rows. Only a list's have to be decompressed.
  bool find_starts(Io& io, int64_t rows, int64_t largest, std::vector<PageStart>& out) {
    pages_.limit(largest);
    int64_t found = 0;
    while (unread_) {
      const int64_t levels = chunks_[0].levels - unread_, before = found;
      bool starts_row = true;
      if (!(spec_.in_list() ? pass_lists(io, found, starts_row) : pass_flat(io, found)))
        return false;
      const int64_t encoding = page_.header.encoding;
      const bool uses_dictionary = encoding == kPlainDictionary || encoding == kRleDictionary;
      if (starts_row) out.push_back({page_.offset, levels, before, uses_dictionary});
    }
    page_ = {};
    return found == rows && !out.empty() && !out[0].levels;
  }

  // Moves a new leaf to a row, by way of a page that starts at or before it.
  bool enter(Io& io, const PageStart& start, int64_t row) {
    if (start.levels < 0 || start.levels >= unread_ || start.rows < 0) return false;
    pages_.read_page_by_page();
    if (start.uses_dictionary) {
      if (!pages_.next(io, page_) || page_.header.type != PageHeader::kDictionary) return false;
      if (page_.header.values < 0 || !values_.set_dictionary(std::move(page_))) return false;
    }
    is_first_ = false;
    pages_.jump(start.offset);
    unread_ -= start.levels;
    taken_ = start.rows;
    for (int64_t at = start.rows; at < row; at += kStride) {
      Taken passed;
      Room none;
      if (!take(io, std::min<int64_t>(row - at, kStride), passed, none)) return false;
    }
    return start.rows <= row;
  }

 private:
  void open_next() {
    const ColumnChunk& chunk = chunks_.at(opened_++);
    pages_ = {chunk.start, chunk.stop, chunk.codec};
    values_ = {spec_.content, spec_.stored};
    unread_ = chunk.levels;
    opened_rows_ += chunk.rows;
    is_first_ = true;
  }

  // Goes on to the next row group if this one has ended, which it must do after just its own rows.
  bool has_levels(Io& io, size_t rows_begun) {
    if (unread_ || left_) return has_page(io);
    if (opened_ == chunks_.size() || taken_ + rows_begun != opened_rows_) return false;
    open_next();
    return has_page(io) && (!spec_.in_list() || (has_repetitions() && !repeated_[0]));
  }

  bool pass_flat(Io& io, int64_t& rows) {
    const PageHeader& header = page_.header;
    do {
      if (!pages_.pass(io, page_) || header.values < 0) return false;
    } while (header.type == PageHeader::kDictionary || !header.values);
    if (header.values > unread_) return false;
    unread_ -= header.values;
    rows += header.values;
    return true;
  }

  bool pass_lists(Io& io, int64_t& rows, bool& starts_row) {
    if (!has_page(io)) return false;
    for (bool is_first = true; left_; is_first = false) {
      if (!has_repetitions()) return false;
      if (is_first) starts_row = !repeated_[0];
      rows += std::count(repeated_, repeated_ + known_repetitions_, 0);
      left_ -= known_repetitions_;
      next_repetition_ = known_repetitions_;
    }
    return true;
  }

  bool take_flat(Io& io, size_t rows, Taken& out) {
    while (out.slots < rows) {
      if (!has_levels(io, out.slots)) return false;
      const size_t count = std::min({rows - out.slots, left_, kStride});
      left_ -= count;
      if (!spec_.present || definitions_.skip_repeats(spec_.present, count)) {
        if (!add_present(count, out)) return false;
        continue;
      }
      fill_present(out.slot_levels, out.slots);
      uint8_t* const levels = out.slot_levels.extend<uint8_t>(count);
      if (!definitions_.take(levels, count) || !add_slots(levels, count, out)) return false;
    }
    return true;
  }

  // A row has ended once the next one is seen to start, or the column has ended.
  bool take_lists(Io& io, size_t rows, Taken& out) {
    int32_t* const starts = out.lists[0].starts.extend<int32_t>(rows + 1);
    size_t row = 0, levels = 0;
    while (!has_ended() && (row < rows || unread_ || left_)) {
      if (!has_levels(io, row) || !has_repetitions()) return false;
      const size_t before = row, count = find_rows(starts, row, rows);
      if (!row || (!before && starts[0])) return false;
      if (!count) break;
      left_ -= count;
      const bool ok = spec_.lists.size() > 1 ? add_nested_lists(count, out)
                      : definitions_.skip_repeats(spec_.present, count)
                          ? add_full_lists(starts, before, row, count, out)
                          : add_any_lists(starts, before, row, count, out);
      next_repetition_ += count;
      if (!ok || (levels += count) > INT32_MAX / 2) return false;
    }
    starts[rows] = items_in(out, 0);
    for (size_t depth = 1; depth < spec_.lists.size(); ++depth) {
      out.lists[depth].starts.push(items_in(out, depth));
    }
    return row == rows;
  }

  // The items of all the lists at a depth.
  int32_t items_in(const Taken& out, size_t depth) const {
    const bool are_lists = depth + 1 < spec_.lists.size();
    return static_cast<int32_t>(are_lists ? out.lists[depth + 1].levels.size : out.slots);
  }

  bool has_repetitions() {
    if (next_repetition_ < known_repetitions_) return true;
    next_repetition_ = 0;
    known_repetitions_ = std::min(left_, kStride);
    std::fill_n(repeated_ + known_repetitions_, 8, 1);
    return repetitions_.take(repeated_, known_repetitions_);
  }

  // Notes where rows start among the known repetitions, and counts the levels up to row `rows`.
  size_t find_rows(int32_t* starts, size_t& row, size_t rows) const {
    const uint8_t* const repeated = repeated_ + next_repetition_;
    const size_t count = known_repetitions_ - next_repetition_;
    for (size_t at = 0; at < count; at += 8) {
      const uint64_t word = load<uint64_t>(repeated + at);  // of levels that have two bits
      for (uint64_t zeros = ~(word | word >> 1) & 0x0101010101010101u; zeros; zeros &= zeros - 1) {
        const size_t start = at + __builtin_ctzll(zeros) / 8;
        if (row == rows) return start;
        starts[row++] = static_cast<int32_t>(start);
      }
    }
    return count;
  }

  bool add_full_lists(int32_t* starts, size_t row, size_t stop, size_t count, Taken& out) {
    for (; row < stop; ++row) starts[row] += static_cast<int32_t>(out.slots);
    return add_present(count, out);
  }

  bool add_any_lists(int32_t* starts, size_t row, size_t stop, size_t count, Taken& out) {
    uint8_t levels[kStride], kept[kStride + 1];
    uint16_t slots_before[kStride];
    if (!definitions_.take(levels, count)) return false;
    const uint8_t* const repeated = repeated_ + next_repetition_;
    const uint8_t item = spec_.lists[0];
    size_t slots = 0;
    bool is_wrong = false;
    for (size_t i = 0; i < count; ++i) {
      const bool is_slot = levels[i] >= item;
      is_wrong |= repeated[i] & !is_slot;
      slots_before[i] = static_cast<uint16_t>(slots);
      kept[slots] = levels[i];
      slots += is_slot;
    }
    fill_present(out.lists[0].levels, row);
    for (uint8_t* level = out.lists[0].levels.extend<uint8_t>(stop - row); row < stop; ++row) {
      *level++ = levels[starts[row]];
      starts[row] = static_cast<int32_t>(out.slots + slots_before[starts[row]]);
    }
    fill_present(out.slot_levels, out.slots);
    out.slot_levels.append(kept, slots);
    return !is_wrong && add_slots(kept, slots, out);
  }

  // A level adds an item at the depth of its repetition, and one at each further depth that it is
  // defined for. The innermost items are the slots.
  bool add_nested_lists(size_t count, Taken& out) {
    uint8_t levels[kStride], kept[kStride];
    if (!definitions_.take(levels, count)) return false;
    const uint8_t* const repeated = repeated_ + next_repetition_;
    const size_t innermost = spec_.lists.size();
    size_t slots = 0, reached = out.depth;
    for (size_t i = 0; i < count; ++i) {
      const uint8_t level = levels[i];
      size_t depth = repeated[i];
      if (depth > reached || (depth && level < spec_.lists[depth - 1])) return false;
      for (; depth < innermost; ++depth) {
        Lists& lists = out.lists[depth];
        const int32_t start = items_in(out, depth) + (depth + 1 == innermost ? slots : 0);
        if (depth) lists.starts.push(start);
        if (!depth) reinterpret_cast<int32_t*>(lists.starts.data)[lists.levels.size] = start;
        lists.levels.push(level);
        if (level < spec_.lists[depth]) break;
      }
      kept[slots] = level;
      slots += depth == innermost;
      reached = depth;
    }
    out.depth = reached;
    out.slot_levels.append(kept, slots);
    return add_slots(kept, slots, out);
  }

  void fill_present(Buffer& levels, size_t size) const {
    const size_t count = size - levels.size;
    std::memset(levels.extend<uint8_t>(count), spec_.present, count);
  }

  bool add_present(size_t count, Taken& out) {
    if (out.are_booleans) {
      out.slots += count;
      return values_.take_booleans(out.values.extend<uint8_t>(count), count);
    }
    return add_values(count, out, [&](auto* to) { return take_values(to, count, out); });
  }

  // Has `fill` write some slots in their stored width, and cuts them down to Arrow's.
  template <class Fill>
  bool add_values(size_t count, Taken& out, Fill&& fill) {
    out.slots += count;
    if (spec_.width == 16) return fill(out.values.extend<__uint128_t>(count));
    if (spec_.width == 8) return fill(out.values.extend<uint64_t>(count));
    if (spec_.width == 4) return fill(out.values.extend<uint32_t>(count));
    uint32_t wide[kStride];
    if (!fill(wide)) return false;
    if (spec_.width == 2) std::copy_n(wide, count, out.values.extend<uint16_t>(count));
    if (spec_.width == 1) std::copy_n(wide, count, out.values.extend<uint8_t>(count));
    return true;
  }

  template <class T>
  bool take_values(T* to, size_t count, Taken& out) {
    if constexpr (sizeof(T) == 4) {
      if (out.words) return take_words(to, count, out);
      if (out.are_booleans) return take_wide_booleans(to, count);
    }
    return spec_.has_bytes() ? values_.take_strings(to, count, out.text)
                             : values_.take_numbers(to, count);
  }

  bool take_wide_booleans(uint32_t* to, size_t count) {
    uint8_t booleans[kStride];
    if (!values_.take_booleans(booleans, count)) return false;
    std::copy_n(booleans, count, to);
    return true;
  }

  bool take_words(uint32_t* to, size_t count, Taken& out) {
    const bool is_new = std::exchange(out.groups_with_words, opened_) != opened_;
    if (is_new && !out.words->add(values_.words())) return false;
    if (!values_.take_indices(to, count)) return false;
    out.words->renumber(to, count);
    return true;
  }

  // It gives more than `count` for a level that is too high. Apart from its caller, it vectorises.
  static size_t count_present(const uint8_t* levels, size_t count, uint8_t present) {
    uint16_t values = 0;
    uint8_t highest = 0;
    for (size_t i = 0; i < count; ++i) {
      values += levels[i] == present;
      highest = levels[i] > highest ? levels[i] : highest;
    }
    return highest > present ? count + 1 : values;
  }

  bool add_slots(const uint8_t* levels, size_t count, Taken& out) {
    const size_t values = count_present(levels, count, spec_.present);
    if (values > count) return false;
    if (values == count) return add_present(count, out);
    return add_values(count, out, [&](auto* to) { return spread(levels, count, values, to, out); });
  }

  template <class T>
  bool spread(const uint8_t* levels, size_t count, size_t values, T* to, Taken& out) {
    constexpr size_t kSlack = Spread<T, false>::kSlack;
    T dense[1 + kStride + kSlack / sizeof(T)];
    dense[0] = static_cast<T>(out.text.size);
    std::memset(dense + 1 + values, 0, kSlack);
    if (!take_values(dense + 1, values, out)) return false;
    const auto run = spec_.has_bytes() ? Spread<T, true>::run : Spread<T, false>::run;
    run(levels, spec_.present, count, dense, to);
    return true;
  }

  bool has_page(Io& io) {
    while (!left_) {
      if (!pages_.next(io, page_) || page_.header.values < 0) return false;
      const bool is_first = std::exchange(is_first_, false);
      if (page_.header.type != PageHeader::kDictionary) {
        if (!start_page()) return false;
      } else if (!is_first || !values_.set_dictionary(std::move(page_))) {
        return false;
      }
    }
    return true;
  }

  bool start_page() {
    const PageHeader& header = page_.header;
    if (header.values > unread_) return false;
    unread_ -= header.values;
    left_ = header.values;
    Span rest = page_.body.bytes, repetitions, definitions;
    if (header.type == PageHeader::kDataV2) {
      const Span levels = page_.levels.bytes;
      repetitions = {levels.begin, levels.begin + header.repetition_bytes};
      definitions = {repetitions.end, levels.end};
    } else if ((spec_.in_list() && !take_levels(header.repetition_encoding, rest, repetitions)) ||
               (spec_.present && !take_levels(header.level_encoding, rest, definitions))) {
      return false;
    }
    const size_t bits = spec_.present ? 32 - __builtin_clz(spec_.present) : 0;
    repetitions_ = {repetitions.begin, repetitions.size(), spec_.lists.size() > 1 ? 2u : 1u};
    definitions_ = {definitions.begin, definitions.size(), bits};
    return values_.start(header.encoding, rest, header.values);
  }

  static bool take_levels(int64_t encoding, Span& rest, Span& levels) {
    return encoding == kRle && take_sized(rest, levels);
  }

  LeafSpec spec_;
  std::vector<ColumnChunk> chunks_;
  size_t opened_ = 0, opened_rows_ = 0;  // the chunks that were begun, and all their rows
  size_t taken_ = 0;                     // rows
  Pages pages_;
  Page page_;
  Values values_;
  bool is_first_ = true;
  int64_t unread_ = 0;  // levels, in this row group's pages to come
  size_t left_ = 0;     // and in this page
  Runs<uint8_t, 2> repetitions_;
  Runs<uint8_t, 8> definitions_;
  uint8_t repeated_[kStride + 8];  // repetition levels, decoded ahead
  size_t next_repetition_ = 0, known_repetitions_ = 0;
  size_t last_values_ = 0, last_text_ = 0;
};

}  // namespace ringfeed::parquet
