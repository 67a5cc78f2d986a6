// The first pass of decoding: check each record, and note in a cell what it gives each column.
// A duplicate key overwrites its cell and a bad record's row is reused, so nothing is undone.
#pragma once

#include <memory>
#include <vector>

#include "tfrecord/example.h"
#include "tfrecord/example_plan.h"

namespace ringfeed::example {

enum class State : uint8_t {
  kAbsent,
  kOne,      // the cell is the feature's only number
  kFeature,  // the cell is the place of an entry of Features
  kSteps,    // the cell is the place of an entry of FeatureLists
  kKindless,
  kMisfit,  // these two are faults, unless a duplicate key follows
  kMisfitSteps,
};

class Scan {
 public:
  // Upper bounds for a column, kOne cells aside.
  struct Room {
    size_t items[2] = {0, 0};  // in the lists of the first two levels, where those vary in size
    size_t bytes = 0;
  };

  std::vector<Fault> faults;

  Scan(const Plan& plan, Span frame)
      : plan_(plan), frame_(frame), rooms_(plan.columns.size()), guesses_(1) {
    const size_t records = tfrecord::count_records(frame);
    // An odd number of cache lines apart, a row's cells don't evict each other.
    stride_ = records < 64 ? records : ((records + 63) / 64 | 1) * 64 + 8;
    const size_t count = bounded_product(stride_, plan.columns.size());
    bounded_product(count, sizeof(uint64_t) + sizeof(State));
    cells_.reset(new uint64_t[count]);
    states_.resize(count);
    payloads_.reserve(records);
    tfrecord::for_each_record(frame, [&](size_t offset, Span payload) { add(offset, payload); });
  }

  size_t rows() const { return payloads_.size(); }
  const Room& room(size_t column) const { return rooms_[column]; }
  const State* states(size_t column) const { return states_.data() + column * stride_; }
  const uint64_t* cells(size_t column) const { return cells_.get() + column * stride_; }

  Span entry(size_t column, size_t row) const {
    const uint64_t cell = cells(column)[row];
    const uint8_t* begin = payloads_[row] + (cell >> 32);
    return {begin, begin + static_cast<uint32_t>(cell)};
  }

  // The keys that have no column.
  std::vector<Keys::Key> unknown() const {
    std::vector<Keys::Key> keys;
    for (size_t key = 0; key < keys_.size(); ++key) {
      if (guesses_[key + 1].column < 0) keys.push_back(keys_[key]);
    }
    return keys;
  }

 private:
  static constexpr uint32_t kHeadMask = 0xFFFF80FF;
  static constexpr size_t kOverread = 16;

  // What a key's entry looks like when it is under 128 bytes, written the usual way:
  //   0A size 0A key_size key 12 size (kind) size 0A size value
  // Guess n + 1 is for key n. Guess 0 stands before a map's first key, and matches nothing.
  struct Guess {
    uint32_t head = ~kHeadMask;            // the four bytes before the key, less the entry's size
    uint32_t next = 0;                     // the guess that followed this one last time
    uint64_t prefix = 0, prefix_mask = 0;  // the key's first 8 bytes
    uint64_t tail = UINT64_MAX >> 1;       // the six bytes after the key, less the value's size
    const uint8_t* key = nullptr;
    size_t cell = 0;  // the column's first
    int32_t column = -1;
    uint32_t key_size = 0;
    Kind kind = kNoKind;
  };

  void add(size_t offset, Span payload) {
    payload_ = payload.begin;
    misfits_.clear();
    const auto add_map = [&](Part part, Span map) {
      if (part == kContext) {
        add_features(map);
      } else {
        add_feature_lists(map);
      }
    };
    Fault fault{read_record(payload, plan_.feature_lists.has_value(), add_map)};
    for (auto misfit = misfits_.rbegin(); !fault.cause && misfit != misfits_.rend(); ++misfit) {
      if (states(misfit->column)[rows()] >= State::kMisfit) fault = *misfit;
    }
    if (!fault.cause) return payloads_.push_back(payload.begin);
    fault.offset = offset;
    faults.push_back(fault);
    for (size_t at = rows(); at < states_.size(); at += stride_) states_[at] = State::kAbsent;
  }

  void add_features(Span map) {
    const bool may_overread = static_cast<size_t>(frame_.end - map.end) >= kOverread;
    uint32_t last = 0;
    while (!map.empty()) {
      if (may_overread) {
        last = add_guessed(map, last);
        if (map.empty()) break;
      }
      const protobuf::Field field = protobuf::take_field(map);
      if (field.tag != protobuf::tag(1, protobuf::kDelimited)) continue;
      const uint32_t found = look_up(kContext, protobuf::entry_key(field.body));
      guesses_[last].next = found;
      last = found;
      const Guess& guess = guesses_[found];
      if (guess.column < 0) continue;
      if (!may_overread || field.body.size() >= 128 || !add_one(guess, field.body)) {
        add_feature(guess.column, field.body);
      }
    }
  }

  // Takes entries for as long as their keys come in the last record's order. Returns the last
  // guess that held. Loads may reach kOverread bytes past the map, and are masked.
  [[gnu::noinline]] uint32_t add_guessed(Span& map, uint32_t last) {
    const Guess* const guesses = guesses_.data();
    uint64_t* const cells = cells_.get() + rows();
    State* const states = states_.data() + rows();
    const uint8_t* at = map.begin;
    for (const uint8_t* const end = map.end; at != end;) {
      const uint32_t next = guesses[last].next;
      const Guess& guess = guesses[next];
      const size_t size = at[1];
      if (size + 2 > static_cast<size_t>(end - at)) break;
      const Span entry{at + 2, at + 2 + size};
      if ((load<uint32_t>(at) & kHeadMask) != guess.head || !has_key(guess, entry)) break;
      if (!read_one(guess, entry, cells, states)) {
        const uint8_t* value = entry.begin + 2 + guess.key_size;
        // Unless the value fills the entry, another key may follow it.
        if (value[0] != 0x12 || value[1] != entry.end - value - 2) break;
        if (guess.column >= 0) add_feature(guess.column, entry);
      }
      at = entry.end;
      last = next;
    }
    map.begin = at;
    return last;
  }

  [[gnu::always_inline]] static bool has_key(const Guess& guess, Span entry) {
    const uint8_t* key = entry.begin + 2;
    const size_t size = guess.key_size;
    if (entry.size() < size + 4) return false;
    if ((load<uint64_t>(key) & guess.prefix_mask) != guess.prefix) return false;
    if (size <= 8) return true;
    for (size_t i = 8; i + 8 < size; i += 8) {
      if (load<uint64_t>(key + i) != load<uint64_t>(guess.key + i)) return false;
    }
    return load<uint64_t>(key + size - 8) == load<uint64_t>(guess.key + size - 8);
  }

  // Reads an entry under 128 bytes that starts with the guess's key, if it holds one number.
  [[gnu::always_inline]] static bool read_one(const Guess& guess, Span entry, uint64_t* cells,
                                              State* states) {
    const size_t size = entry.size() - guess.key_size - 8;
    if (size - 1 >= 10) return false;
    const uint8_t* value = entry.end - size;
    if (load<uint64_t>(value - 8) >> 16 != guess.tail + size * 0x010001000100) return false;
    uint64_t word = load<uint64_t>(value);
    if (guess.kind == kFloat) {
      if (size != 4) return false;
    } else if (__builtin_expect(size <= 8, 1)) {
      const uint64_t ends = ~word & protobuf::kHighBits;
      if (!ends || static_cast<size_t>(__builtin_ctzll(ends)) != 8 * size - 1) return false;
      word = protobuf::squeeze_varint(word & (ends ^ (ends - 1)));
    } else {
      if (~word & protobuf::kHighBits || value[8] >> 7 != size - 9 || value[size - 1] >> 7) {
        return false;
      }
      word = protobuf::squeeze_varint(word) | uint64_t{value[8] & 0x7Fu} << 56;
      if (size == 10) word |= uint64_t{value[9]} << 63;
    }
    cells[guess.cell] = word;
    states[guess.cell] = State::kOne;
    return true;
  }

  // For an entry under 128 bytes whose key was looked up.
  bool add_one(const Guess& guess, Span entry) {
    return load<uint16_t>(entry.begin) == guess.head >> 16 &&
           read_one(guess, entry, cells_.get() + rows(), states_.data() + rows());
  }

  [[gnu::noinline]] void add_feature(size_t column, Span entry) {
    Tally tally{plan_.columns[column].text};
    const Kind kind = read_entry(entry, tally);
    if (kind == kNoKind) return set(column, State::kKindless, entry);
    set(column, fits(column, 0, kind, tally) ? State::kFeature : State::kMisfit, entry);
  }

  void add_feature_lists(Span map) {
    protobuf::for_each(map, 1, [&](Span entry) {
      const uint32_t found = look_up(kFeatureLists, protobuf::entry_key(entry));
      const int64_t column = guesses_[found].column;
      if (column < 0) return;
      const State state = states(column)[rows()];
      if (state == State::kAbsent || state == State::kSteps || state == State::kMisfitSteps) {
        set(column, steps_fit(column, entry) ? State::kSteps : State::kMisfitSteps, entry);
      } else {
        misfit("shared", column, 0);
        set(column, State::kMisfit, entry);
      }
    });
  }

  bool steps_fit(size_t index, Span entry) {
    const Column& column = plan_.columns[index];
    if (!column.shapes[1].possible) return misfit("not_steps", index, 0);
    int64_t steps = 0;
    bool fit = true;
    for_each_step(entry, [&](Span step) {
      Tally tally{column.text};
      const Kind kind = read_feature(step, kNoKind, tally);
      fit = fit && (kind == kNoKind || fits(index, 1, kind, tally));
      ++steps;
    });
    rooms_[index].items[0] += steps;
    if (fit && column.levels[0] > 0 && column.levels[0] != steps) {
      fit = misfit("steps", index, steps);
    }
    return fit;
  }

  bool fits(size_t index, int depth, Kind kind, const Tally& tally) {
    const Column& column = plan_.columns[index];
    const Shape& shape = column.shapes[depth];
    if (!shape.possible) return misfit("only_steps", index, kind);
    if (kind != column.kind) return misfit("kind", index, kind);
    if (!shape.takes(tally.count)) return misfit("count", index, tally.count);
    if (!tally.is_text) return misfit("utf8", index, 0);
    if (shape.ragged) rooms_[index].items[depth] += shape.items(tally.count);
    rooms_[index].bytes += tally.size;
    return true;
  }

  [[gnu::cold]] bool misfit(const char* cause, int64_t column, int64_t found) {
    misfits_.push_back({cause, 0, column, found});
    return false;
  }

  void set(size_t column, State state, Span entry) {
    states_[column * stride_ + rows()] = state;
    cells_[column * stride_ + rows()] = uint64_t(entry.begin - payload_) << 32 | entry.size();
  }

  uint32_t look_up(Part part, Span key) {
    const uint32_t found = keys_.number(part, key) + 1;
    if (found == guesses_.size()) guesses_.push_back(make_guess(part, key));
    return found;
  }

  [[gnu::noinline]] Guess make_guess(Part part, Span key) const {
    Guess guess;
    guess.column = static_cast<int32_t>(plan_.route(part, key));
    if (key.size() >= 128) return guess;
    guess.key = key.begin;
    guess.key_size = static_cast<uint32_t>(key.size());
    guess.head = guess.key_size << 24 | 0x0A000A;
    for (size_t i = 0; i < key.size() && i < 8; ++i) {
      guess.prefix |= uint64_t{key.begin[i]} << 8 * i;
      guess.prefix_mask |= uint64_t{0xFF} << 8 * i;
    }
    if (guess.column < 0) return guess;
    const Column& column = plan_.columns[guess.column];
    if (column.kind >= kFloat && column.shapes[0].possible && column.shapes[0].width == 1) {
      guess.kind = column.kind;
      guess.cell = guess.column * stride_;
      guess.tail = 0x000A02000412 | uint64_t{protobuf::tag(column.kind, protobuf::kDelimited)}
                                        << 16;
    }
    return guess;
  }

  const Plan& plan_;
  const Span frame_;
  size_t stride_;  // between columns, in cells_ and states_
  std::unique_ptr<uint64_t[]> cells_;
  std::vector<State> states_;
  std::vector<Room> rooms_;
  std::vector<const uint8_t*> payloads_;  // by row
  Keys keys_;
  std::vector<Guess> guesses_;
  const uint8_t* payload_ = nullptr;  // of the current record
  std::vector<Fault> misfits_;        // of the current record
};

}  // namespace ringfeed::example
