// The messages of tf.train.Example and SequenceExample, read as protobuf would merge them.
#pragma once

#include <vector>

#include "common/protobuf.h"
#include "tfrecord/tfrecord.h"

namespace ringfeed::example {

// Both are numbered as the fields that hold them.
enum Kind : uint8_t { kNoKind, kBytes, kFloat, kInt64 };
enum Part : uint8_t { kContext = 1, kFeatureLists };

// Why a record is left out. `cause` is a key that formats/tfrecord.py puts into words.
struct Fault {
  const char* cause;
  size_t offset = 0;    // of the record, in its frame
  int64_t column = -1;  // where one is to blame
  int64_t found = 0;    // the kind, or the count, that didn't fit
};

// Gives a Feature's values to a sink, and returns its kind. `kind` is that of the pieces that
// this one merges into: another kind replaces their values.
template <class Sink>
inline Kind read_feature(Span feature, Kind kind, Sink& sink) {
  while (!feature.empty()) {
    auto [tag, list] = protobuf::take_field(feature);
    if ((tag & 7) != protobuf::kDelimited || tag >> 3 > kInt64) continue;
    if (kind != kNoKind && kind != tag >> 3) sink.restart();
    kind = static_cast<Kind>(tag >> 3);
    while (!list.empty()) {
      const protobuf::Field field = protobuf::take_field(list);
      const bool delimited = field.tag == protobuf::tag(1, protobuf::kDelimited);
      if (kind == kInt64) {
        if (delimited || field.tag == protobuf::tag(1, protobuf::kVarint)) sink.ints(field.body);
      } else if (kind == kFloat) {
        if (delimited || field.tag == protobuf::tag(1, protobuf::kFixed32)) sink.floats(field.body);
      } else if (delimited) {
        sink.bytes(field.body);
      }
    }
  }
  return kind;
}

// As `read_feature`, for an entry of Features.
template <class Sink>
inline Kind read_entry(Span entry, Sink& sink) {
  Kind kind = kNoKind;
  protobuf::for_each(entry, 2, [&](Span feature) { kind = read_feature(feature, kind, sink); });
  return kind;
}

// Calls `visit(feature)` for each step in an entry of FeatureLists.
template <class Visit>
inline void for_each_step(Span entry, Visit&& visit) {
  protobuf::for_each(entry, 2, [&](Span list) { protobuf::for_each(list, 1, visit); });
}

// The sink that checks and measures.
struct Tally {
  bool wants_text = false;
  bool is_text = true;
  size_t count = 0, size = 0;

  void restart() { *this = {wants_text}; }
  void ints(Span run) { count += protobuf::count_varints(run); }
  void floats(Span run) {
    if (run.size() % 4) protobuf::malformed();
    count += run.size() / 4;
  }
  void bytes(Span value) {
    ++count;
    size += value.size();
    if (wants_text && !protobuf::is_utf8(value)) is_text = false;
  }
};

// Whether an Example's unknown field 2 is really a SequenceExample's feature lists.
[[gnu::cold]] inline bool holds_feature_lists(Span field) try {
  bool found = false;
  protobuf::for_each(field, 1, [&](Span entry) {
    found = true;
    Tally tally;
    for_each_step(entry, [&](Span step) { read_feature(step, kNoKind, tally); });
  });
  return found;
} catch (const protobuf::Malformed&) {
  return false;
}

// Checks a record's CRC, and calls `visit(part, map)` for its context, then its feature lists.
// Returns the cause of a fault, or null.
template <class Visit>
inline const char* read_record(Span payload, bool sequences, Visit&& visit) try {
  if (!tfrecord::crc_matches(payload)) return "crc";
  if (payload.size() > protobuf::kMaxMessageBytes) return "malformed";
  protobuf::for_each(payload, kContext, [&](Span map) { visit(kContext, map); });
  bool misread = false;
  protobuf::for_each(payload, kFeatureLists, [&](Span map) {
    if (sequences) {
      visit(kFeatureLists, map);
    } else {
      misread |= holds_feature_lists(map);
    }
  });
  return misread ? "sequence" : nullptr;
} catch (const protobuf::Malformed&) {
  return "malformed";
}

// Numbers the keys of one frame from 0, in order of appearance. It holds views of the frame.
class Keys {
 public:
  struct Key {
    Part part;
    Span name;
    uint64_t hash;
  };

  size_t size() const { return keys_.size(); }
  const Key& operator[](size_t number) const { return keys_[number]; }

  // A new key gets the number `size()`. One that isn't UTF-8 is malformed.
  uint32_t number(Part part, Span name) {
    const uint64_t hash = hash_of(part, name);
    for (size_t at = hash;; ++at) {
      const uint32_t found = table_[at & (table_.size() - 1)];
      if (found == kFree) return add({part, name, hash});
      const Key& key = keys_[found];
      if (key.hash == hash && key.part == part && key.name.size() == name.size() &&
          (name.size() < 8 || key.name.text() == name.text())) {
        return found;
      }
    }
  }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  // Every step is invertible, so names of one size under 8 bytes never share a hash.
  static uint64_t hash_of(Part part, Span name) {
    const auto mix = [](uint64_t x) {
      x *= 0x9E3779B97F4A7C15;
      return x ^ x >> 32;
    };
    uint64_t hash = mix(name.size() << 2 | part), last = 0;
    for (; name.size() >= 8; name.begin += 8) hash = mix(hash ^ load<uint64_t>(name.begin));
    if (const size_t n = name.size(); n >= 4) {
      last = uint64_t{load<uint32_t>(name.begin)} << 32 | load<uint32_t>(name.end - 4);
    } else if (n) {
      last = name.begin[0] << 16 | name.begin[n / 2] << 8 | name.begin[n - 1];
    }
    return mix(mix(hash ^ last));
  }

  [[gnu::noinline]] uint32_t add(const Key& key) {
    if (!protobuf::is_utf8(key.name)) protobuf::malformed();
    keys_.push_back(key);
    size_t first = keys_.size() - 1;
    if (4 * keys_.size() > table_.size()) {
      table_.assign(2 * table_.size(), kFree);
      first = 0;
    }
    for (size_t number = first; number < keys_.size(); ++number) {
      size_t at = keys_[number].hash;
      while (table_[at & (table_.size() - 1)] != kFree) ++at;
      table_[at & (table_.size() - 1)] = static_cast<uint32_t>(number);
    }
    return static_cast<uint32_t>(keys_.size() - 1);
  }

  std::vector<Key> keys_;
  std::vector<uint32_t> table_ = std::vector<uint32_t>(512, kFree);
};

}  // namespace ringfeed::example
