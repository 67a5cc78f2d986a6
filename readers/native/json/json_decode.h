// Parses lines straight into the columns of a plan, in one pass.
#pragma once

#include <set>

#include "json/json_columns.h"
#include "json/json_export.h"
#include "json/json_lines.h"

namespace ringfeed::json {

// Absent values take memory but no text, so the frame's size doesn't bound them. Together these
// keep every length and offset within 32 bits.
inline constexpr size_t kMaxBlanks = 1 << 27, kMaxFrameBytes = INT32_MAX - kMaxBlanks;

struct TooLarge : std::length_error {
  TooLarge() : std::length_error("the batch is too large") {}
};

class Decoder {
 public:
  std::vector<Fault> faults;
  std::vector<uint32_t> starts;                   // each row's offset in the frame
  std::set<std::pair<int, std::string>> unknown;  // each struct's first new key that isn't null
  size_t lone_surrogates = 0;

  Decoder(const Plan& plan, Text data, size_t size, bool keep_going,
          utf8::Simd widest = utf8::Simd::kAvx512)
      : plan_(plan), columns_(plan.size()) {
    if (size > kMaxFrameBytes) throw TooLarge();
    for (size_t id = 0; id < plan.size(); ++id) {
      if (plan[id].has_offsets()) columns_[id].values.push<int32_t>(0);
    }
    bool reserved = false;
    const auto row = [&](Cursor& in) {
      const size_t start = in.at - data;
      if (!reserved && start > kStrideBytes) {
        reserve(1.125 * size / start);
        reserved = true;
      }
      if (plan.bare()) {
        bare_row(in);
      } else {
        object(in, 0, 1);
      }
      in.finish_line();
      lone_surrogates = in.lone_surrogates;
      starts.push_back(start);
      news_.clear();
    };
    const auto undo = [&] {
      truncate(0, starts.size());
      for (; !news_.empty(); news_.pop_back()) unknown.erase(news_.back());
    };
    faults = for_each_row(data, size, keep_going, plan.bare(), widest, row, undo);
    for (size_t id = 0; id < plan.size(); ++id) {  // parents come first
      if (plan[id].kind != Kind::kStruct) continue;
      for (const int child : plan[id].children) catch_up(child, columns_[id].length);
    }
  }

  void export_to(ArrowArray& out) { out = Export::of(plan_, columns_, 0); }

 private:
  // The first rows tell how large the buffers will get, which spares copying them as they grow.
  void reserve(double factor) {
    for (Column& column : columns_) {
      for (Buffer* buffer : {&column.values, &column.bytes}) {
        buffer->reserve(static_cast<size_t>(std::min(buffer->size * factor, 16e6)));
      }
    }
  }

  void bare_row(Cursor& in) {
    if (plan_[0].children.empty()) {
      in.skip(0);
    } else {
      value(in, plan_[0].children[0], 0);
    }
    ++columns_[0].length;
  }

  // Appends a value that lies in a container at `depth`.
  void value(Cursor& in, int id, int depth) {
    const Node& node = plan_[id];
    Column& column = columns_[id];
    const uint8_t first = in.next();
    const Text start = in.at;
    if (first == 'n') {
      in.literal("null");
      return add_blanks(id, 1, true);
    }
    bool fits = false;
    switch (node.kind) {
      case Kind::kNull:
        break;
      case Kind::kBool:
        fits = in.take("true") || in.take("false");
        if (fits) column.values.push<uint8_t>(first == 't');
        break;
      case Kind::kInt:
      case Kind::kUint:
        fits = starts_number(first) && add_integer(in.number(), node, column.values);
        break;
      case Kind::kFloat:
        fits = starts_number(first) && add_float(in.number(), node, column.values);
        break;
      case Kind::kString:
      case Kind::kText:
        if (first == '"') {
          in.string(column.bytes);
          fits = true;
          column.values.push<int32_t>(column.bytes.size);
          break;
        }
        if (!node.declared && (node.kind == Kind::kString || first == '[' || first == '{')) break;
        [[fallthrough]];
      case Kind::kJson:
        in.skip(depth);
        column.bytes.append(start, in.at - start);
        column.values.push<int32_t>(column.bytes.size);
        fits = true;
        break;
      case Kind::kList:
      case Kind::kFixedList:
        fits = first == '[' && array(in, node, column, depth + 1);
        break;
      case Kind::kMap:
        fits = first == '{';
        if (fits) map(in, node, column, depth + 1);
        break;
      case Kind::kStruct:
        if (first == '{') return object(in, id, depth + 1);
    }
    if (!fits) {
      in.at = start;
      in.skip(depth);  // bad syntax is the better explanation
      throw Refusal{Cause::kMisfit, start, id, in.at};
    }
    ++column.length;
  }

  static bool starts_number(uint8_t c) { return is_digit(c) || c == '-' || c == 'N' || c == 'I'; }

  static bool add_integer(Number n, const Node& node, Buffer& values) {
    if (!n.integer) {
      if (!node.declared || n.special) return false;
      if (!n.digits) n.exponent = 0;
      for (; n.exponent < 0 && n.digits % 10 == 0; ++n.exponent) n.digits /= 10;
      for (; n.exponent > 0 && n.digits <= UINT64_MAX / 10; --n.exponent) n.digits *= 10;
      if (n.exponent) return false;
    }
    uint64_t most = node.most;
    if (n.negative) most = node.kind == Kind::kInt ? most + 1 : 0;
    if (n.overflow || n.digits > most) return false;
    const uint64_t bits = n.negative ? -n.digits : n.digits;
    switch (node.width) {
      case 1:
        values.push<uint8_t>(bits);
        break;
      case 2:
        values.push<uint16_t>(bits);
        break;
      case 4:
        values.push<uint32_t>(bits);
        break;
      default:
        values.push(bits);
    }
    return true;
  }

  static bool add_float(const Number& n, const Node& node, Buffer& values) {
    if (n.integer && !node.declared && !n.is_exact_double()) return false;
    const double value = n.to_double();
    if (node.size == 8) {
      values.push(value);
      return true;
    }
    const auto narrow = static_cast<float>(value);
    if (!n.special && std::fabs(narrow) >= (node.size == 2 ? 65520 : HUGE_VALF)) return false;
    values.push(narrow);
    return true;
  }

  bool array(Cursor& in, const Node& node, Column& column, int depth) {
    const int id = node.children[0];
    const Node& item = plan_[id];
    Column& items = columns_[id];
    const size_t before = items.length;
    const bool integers = item.kind == Kind::kInt || item.kind == Kind::kUint;
    for (bool go = in.open(']', depth); go; go = in.more(']')) {
      if (integers && is_digit(in.next())) {
        if (item.width == 8) add_short_integers<uint64_t>(in, item, items);
        if (item.width == 4) add_short_integers<uint32_t>(in, item, items);
        if (item.width == 2) add_short_integers<uint16_t>(in, item, items);
      }
      value(in, id, depth);
    }
    if (node.kind == Kind::kFixedList) return items.length - before == node.size;
    column.values.push<int32_t>(items.length);
    return true;
  }

  // Token ids: takes items of up to eight digits that a comma follows. The commas are found first,
  // so that reading one item needn't wait for the length of the one before.
  template <class T>
  static void add_short_integers(Cursor& in, const Node& node, Column& column) {
    const uint64_t most = node.most;
    Text at = in.at;
    for (bool plain = true; plain && in.end - at >= 64 + 8;) {
      uint8_t* const out = column.values.room(32 * sizeof(T));
      const Text window = at;
      uint64_t commas = commas_in(window);
      size_t count = 0;
      for (; commas; commas &= commas - 1) {
        const Text first = at + (*at == ' ');  // steps over a space with no branch
        const Text comma = window + __builtin_ctzll(commas);
        const DigitRun run(first);
        if (!run.length || first + run.length != comma) break;
        const uint64_t number = run.value();
        if (number < kLeastOfLength[run.length]) break;  // JSON forbids a leading zero
        if (number > most) break;
        const T narrow = static_cast<T>(number);
        std::memcpy(out + count++ * sizeof(T), &narrow, sizeof(T));
        at = comma + 1;
      }
      column.values.size += count * sizeof(T);
      column.length += count;
      plain = count && !commas;
    }
    in.at = at;
  }

  // A bit for each of 64 bytes.
  static uint64_t commas_in(Text at) {
    constexpr uint64_t kLow = 0x7F7F7F7F7F7F7F7F;
    uint64_t commas = 0;
    for (int i = 0; i < 64; i += 8) {
      const uint64_t word = word_at(at + i) ^ 0x2C2C2C2C2C2C2C2C;
      const uint64_t zeros = ~(((word & kLow) + kLow) | word | kLow);
      commas |= (zeros * 0x0002040810204081 >> 56) << i;
    }
    return commas;
  }

  void map(Cursor& in, const Node& node, Column& column, int depth) {
    const std::vector<int>& parts = plan_[node.children[0]].children;
    Column& entries = columns_[node.children[0]];
    Column& keys = columns_[parts[0]];
    for (bool go = in.open('}', depth); go; go = in.more('}')) {
      const std::string_view name = in.key();
      keys.bytes.append(name.data(), name.size());
      keys.values.push<int32_t>(keys.bytes.size);
      ++keys.length;
      value(in, parts[1], depth);
      ++entries.length;
    }
    column.values.push<int32_t>(entries.length);
  }

  void object(Cursor& in, int id, int depth) {
    const Node& node = plan_[id];
    const size_t row = columns_[id].length, count = node.children.size();
    size_t place = 0, filled = 0;
    for (bool go = in.open('}', depth); go; go = in.more('}')) {
      in.next();
      if (place == count || !take_key(in, plan_[node.children[place]])) {
        const std::string_view name = in.key();
        const auto found = node.places.find(name);
        if (found == node.places.end()) {
          if ((id || !plan_.selective()) && in.next() != 'n') note_unknown(id, name);
          in.skip(depth);
          continue;
        }
        place = found->second;
      }
      const int child = node.children[place++];
      if (columns_[child].length > row) {  // the last one wins
        truncate(child, row);
        --filled;
      }
      catch_up(child, row);
      value(in, child, depth);
      ++filled;
    }
    absent_ += count - filled;
    if (absent_ > kMaxBlanks) throw TooLarge();  // before any is stored
    ++columns_[id].length;
  }

  // Most rows have their keys in the plan's order, written in the plainest way.
  static bool take_key(Cursor& in, const Node& node) {
    if (node.key.size() > 8 || in.end - in.at < 8) return !node.key.empty() && in.take(node.key);
    const uint64_t differences = word_at(in.at) ^ node.key_word;
    if (node.key.empty() || differences << (64 - 8 * node.key.size())) return false;
    in.at += node.key.size();
    return true;
  }

  void note_unknown(int id, std::string_view name) {
    const auto noted = unknown.lower_bound({id, {}});
    if (noted == unknown.end() || noted->first != id)
      news_.push_back(unknown.emplace(id, name).first);
  }

  // Appends nulls or, as filling for null fixed lists, zeros.
  void add_blanks(int id, size_t count, bool null) {
    blanks_ += count;
    if (blanks_ > kMaxBlanks) throw TooLarge();
    const Node& node = plan_[id];
    Column& column = columns_[id];
    if (null && node.kind != Kind::kNull) {
      for (size_t i = 0; i < count; ++i) column.nulls.push_back(column.length + i);
    }
    if (node.has_offsets()) {
      const size_t offset = column.offset(column.length);
      for (size_t i = 0; i < count; ++i) column.values.push<int32_t>(offset);
    } else if (const size_t size = count * node.width) {
      std::memset(column.values.room(size), 0, size);
      column.values.size += size;
    } else if (node.kind == Kind::kFixedList) {
      add_blanks(node.children[0], count * node.size, false);
    }
    column.length += count;
  }

  // A struct's member may lag behind it until its next value, so an absent key costs no time.
  void catch_up(int id, size_t length) {
    if (columns_[id].length < length) add_blanks(id, length - columns_[id].length, true);
  }

  // Keeps the first `length` values, and drops any that is half written.
  void truncate(int id, size_t length) {
    const Node& node = plan_[id];
    Column& column = columns_[id];
    column.length = length;
    column.values.size = (node.has_offsets() ? length + 1 : length) * node.width;
    while (!column.nulls.empty() && column.nulls.back() >= length) column.nulls.pop_back();
    size_t inner = node.kind == Kind::kFixedList ? length * node.size : length;
    if (node.has_offsets()) inner = column.offset(length);
    if (node.has_bytes()) column.bytes.size = inner;
    for (const int child : node.children) {
      if (columns_[child].length >= inner) truncate(child, inner);
    }
  }

  const Plan& plan_;
  std::vector<Column> columns_;
  std::vector<decltype(unknown)::iterator> news_;  // the unknown keys that this row added
  size_t blanks_ = 0, absent_ = 0;
};

}  // namespace ringfeed::json
