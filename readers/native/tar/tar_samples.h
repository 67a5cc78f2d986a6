// WebDataset's samples: runs of members that share a key.
// Framing them, and noticing a key's return.
#pragma once

#include <functional>
#include <set>
#include <stdexcept>
#include <vector>

#include "tar/tar.h"

namespace ringfeed::tar {

// A member's name, split at the first dot of its last part or, by `stem`, at the last.
struct Name {
  Text key, field;  // the key is empty if the member belongs to no sample
};

// Lowers the field's case in place. The result is a view of the member's name.
inline Name split_any_name(Member& member, bool stem) {
  const Text name = member.name, top = name.substr(0, name.find('/'));
  const size_t base = name.rfind('/') + 1, first = name.find('.', base);
  if (first == Text::npos || first == base) return {};
  const size_t dot = stem ? name.rfind('.') : first;
  if (top.size() >= 4 && top.substr(0, 2) == "__" && top.substr(top.size() - 2) == "__") return {};
  for (size_t i = dot + 1; i < name.size(); ++i) {
    if (name[i] >= 'A' && name[i] <= 'Z') member.name[i] += 'a' - 'A';
  }
  return {name.substr(0, dot), name.substr(dot + 1)};
}

inline Name split_name(Member& member, bool stem) {
  return member.regular ? split_any_name(member, stem) : Name{};
}

struct Rules {
  uint64_t max_sample_bytes;
  bool concatenated;  // another archive may follow an end marker
  bool stem = false;
};

struct Cut {
  size_t end;  // of whole samples
  Stop stop;   // what is wrong with what follows them
};

// The first boundary at or past `target`, or else the last. A sample is known to be whole only
// when what follows it is seen, so a boundary always has a sound header or an end marker after
// it, or is the file's end. Thus the data that is left says by itself whether the archive has
// ended.
inline Cut cut(Text data, size_t target, bool final, Rules rules) {
  const uint64_t limit = std::min<uint64_t>(rules.max_sample_bytes, uint64_t{1} << 62);
  size_t end = 0;
  uint64_t held = 0;  // in the bodies since `end`
  bool after_marker = false;
  std::string key;
  Member member;
  const auto wanting = [&](Stop stop) { return Cut{end, final ? stop : Stop::kFine}; };
  for (size_t at = 0;;) {
    const Text rest = data.substr(at);
    if (rest.size() < 2 * kBlock && is_zero(rest)) {
      if (final && (after_marker || rest.size() >= kBlock)) return {data.size(), Stop::kFine};
      return wanting(Stop::kNoEnd);
    }
    if (rest.size() >= kBlock && is_zero(rest.substr(0, kBlock))) {
      const bool marker = is_zero(rest.substr(0, 2 * kBlock));
      if (!marker && !after_marker) return {end, Stop::kBadHeader};
      if (marker) {
        end = at;
        if (end && end >= target) return {end, Stop::kFine};
      }
      after_marker = true;
      key.clear();
      at += kBlock;
      continue;
    }
    if (after_marker && !rules.concatenated) return {end, Stop::kAfterEnd};
    after_marker = false;
    const Stop stop = read_member(data, at, member);
    if (stop != Stop::kFine) return stop == Stop::kCut ? wanting(stop) : Cut{end, stop};
    const Name name = split_name(member, rules.stem);
    if (key.empty() || (!name.key.empty() && name.key != key)) {
      end = at;
      if (end && end >= target) return {end, Stop::kFine};
      key = name.key;
      held = 0;
    }
    held += member.size;
    if (held > limit || member.end() - end > limit + kMaxHeaderBytes) {
      return {end, Stop::kTooLong};
    }
    if (member.end() > data.size()) return wanting(Stop::kCut);
    at = member.end();
  }
}

// For a frame that `cut` gave, calls `visit(offset, member, name, opens)` for each member of a
// sample, where `opens` marks the sample's first, `on_link(offset, member, name)` for each link
// that is named like one, and `on_marker()` for each block of zeros.
template <class Visit, class OnLink, class OnMarker>
inline void for_each_field(Text frame, bool stem, Visit&& visit, OnLink&& on_link,
                           OnMarker&& on_marker) {
  std::string key;
  Member member;
  for (size_t at = 0; at < frame.size();) {
    if (is_zero(frame.substr(at, kBlock))) {
      on_marker();
      key.clear();
      at += kBlock;
      continue;
    }
    if (read_member(frame, at, member) != Stop::kFine || member.end() > frame.size()) {
      throw std::invalid_argument("a frame must hold whole members");
    }
    if (const Name name = split_name(member, stem); !name.key.empty()) {
      const bool opens = name.key != key;
      if (opens) key = name.key;
      visit(at, member, name, opens);
    } else if (member.hard_link || member.symbolic_link) {
      if (const Name link = split_any_name(member, stem); !link.key.empty())
        on_link(at, member, link);
    }
    at = member.end();
  }
}

inline void ignore_link(size_t, const Member&, Name) {}

// Where each sample's first member starts.
inline std::vector<int64_t> starts(Text frame, bool stem) {
  std::vector<int64_t> found;
  const auto visit = [&](size_t offset, const Member&, Name, bool opens) {
    if (opens) found.push_back(offset);
  };
  for_each_field(frame, stem, visit, ignore_link, [] {});
  return found;
}

// The keys that one archive has had so far, as 64-bit hashes.
class Keys {
 public:
  struct Verdict {
    int64_t offset = -1;  // of the first sample whose key has come before
    std::string key;
    bool lacking = false;  // some sample lacks one of the fields
  };

  explicit Keys(const std::vector<std::string>& fields, bool stem = false)
      : fields_(fields.begin(), fields.end()), stem_(stem) {}

  Verdict add(Text frame) {
    Verdict verdict;
    size_t found = fields_.size();
    const auto visit = [&](size_t offset, const Member&, Name name, bool opens) {
      if (opens) {
        verdict.lacking |= found < fields_.size();
        found = 0;
        if (!insert(std::hash<Text>{}(name.key)) && verdict.offset < 0) {
          verdict.offset = static_cast<int64_t>(offset);
          verdict.key = name.key;
        }
      }
      found += fields_.count(name.field);
    };
    for_each_field(frame, stem_, visit, ignore_link, [&] {
      table_ = {};
      count_ = 0;
    });
    verdict.lacking |= found < fields_.size();
    return verdict;
  }

 private:
  static_assert(sizeof(size_t) == 8, "shorter hashes would collide");

  bool insert(size_t hash) {
    if (4 * count_ >= 3 * table_.size()) {
      std::vector<size_t> old(std::max<size_t>(64, 2 * table_.size()));
      old.swap(table_);
      for (const size_t kept : old) {
        if (kept) slot(kept) = kept;
      }
    }
    if (!hash) hash = 1;  // zero marks a free slot
    size_t& place = slot(hash);
    if (place) return false;
    place = hash;
    ++count_;
    return true;
  }

  size_t& slot(size_t hash) {
    for (size_t at = hash;; ++at) {
      size_t& place = table_[at & (table_.size() - 1)];
      if (!place || place == hash) return place;
    }
  }

  std::set<std::string, std::less<>> fields_;
  bool stem_;
  std::vector<size_t> table_;
  size_t count_ = 0;
};

}  // namespace ringfeed::tar
