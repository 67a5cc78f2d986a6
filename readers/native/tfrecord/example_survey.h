// Which features a frame holds, and of which kinds: what a schema is inferred from.
#pragma once

#include <array>
#include <vector>

#include "tfrecord/example.h"

namespace ringfeed::example {

struct Survey {
  Keys keys;
  // For each key and each Kind, the offset of the first sound record that has it, or -1.
  // Any occurrence of the key counts as one of kNoKind.
  std::vector<std::array<int64_t, 4>> first;
  std::vector<Fault> faults;
  int64_t foreign = -1;  // the first record with fields, none of them an Example's
};

inline Survey survey(Span frame, bool sequences) {
  Survey out;
  std::vector<uint8_t> kinds;  // by key, a bit per Kind; a duplicate overwrites it
  std::vector<uint32_t> seen;
  tfrecord::for_each_record(frame, [&](size_t offset, Span payload) {
    seen.clear();
    bool known = payload.empty();
    const char* cause = read_record(payload, sequences, [&](Part part, Span map) {
      known = true;
      protobuf::for_each(map, 1, [&](Span entry) {
        const uint32_t key = out.keys.number(part, protobuf::entry_key(entry));
        if (key == kinds.size()) {
          kinds.push_back(0);
          out.first.push_back({-1, -1, -1, -1});
        }
        Tally tally;
        uint8_t bits = 1 << kNoKind;
        if (part == kContext) {
          bits |= 1 << read_entry(entry, tally);
        } else {
          for_each_step(entry, [&](Span step) { bits |= 1 << read_feature(step, kNoKind, tally); });
        }
        kinds[key] = bits;
        seen.push_back(key);
      });
    });
    if (cause) return out.faults.push_back({cause, offset});
    if (!known && out.foreign < 0) out.foreign = offset;
    for (const uint32_t key : seen) {
      for (int kind = kNoKind; kind <= kInt64; ++kind) {
        if (kinds[key] >> kind & 1 && out.first[key][kind] < 0) out.first[key][kind] = offset;
      }
    }
  });
  return out;
}

}  // namespace ringfeed::example
