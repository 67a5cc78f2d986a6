// Row groups' columns as Arrow arrays: flat values, in structs and in up to three levels of lists.
// Whatever else it meets, damage included, it declines, and the caller turns to pyarrow.
#pragma once

#include <array>
#include <deque>
#include <stdexcept>

#include "common/arrow_array.h"
#include "parquet/parquet_leaf.h"

namespace ringfeed::parquet {

// An array of nulls has a leaf too, but no buffers.
enum class Kind { kLeaf, kStruct, kList, kLargeList, kFixedList, kNulls };

// One Arrow array. Nodes are listed with each parent before its children, and leaves in that order.
struct Node {
  Kind kind;
  uint8_t defined;  // the least definition level at which it isn't null, or 0 if it never is
  size_t count;     // a struct's members, a fixed list's items, or a dictionary's most words
};

// The arrays of some rows, with their memory.
class Arrays : ArrayOwner {
 public:
  // False if the leaves don't agree on the structs and lists that they share, or a dictionary is
  // too long for its indices.
  static bool build(const std::vector<Node>& nodes, std::vector<Taken> leaves, Room& room,
                    ArrowArray& out) {
    auto* const self = new Arrays(nodes, std::move(leaves), room);
    const bool agree = self->agree_;
    out = self->arrays_.front();
    return agree;
  }

 private:
  Arrays(const std::vector<Node>& nodes, std::vector<Taken> leaves, Room& room)
      : leaves_(std::move(leaves)), room_(room), next_node_(nodes.data()) {
    add(0);
  }

  // The next node and those below it, which lie in `depth` lists. Its first leaf tells its nulls
  // and its offsets.
  ArrowArray* add(size_t depth) {
    const Node node = *next_node_++;
    const size_t first = next_leaf_;
    Taken& leaf = leaves_[first];
    const bool holds_lists = depth < kMostLists && leaf.lists[depth].starts.size;
    const size_t length = holds_lists ? leaf.lists[depth].starts.size / 4 - 1 : leaf.slots;
    ArrowArray& array = arrays_.emplace_back();
    auto& buffers = buffers_.emplace_back();
    auto& children = children_.emplace_back();
    const Buffer& levels = holds_lists ? leaf.lists[depth].levels : leaf.slot_levels;
    const size_t nulls = node.defined ? add_validity(levels, node.defined, buffers[0]) : 0;
    size_t n_buffers = 1;
    if (node.kind == Kind::kNulls) {
      ++next_leaf_;
      agree_ &= nulls == length;
      n_buffers = 0;
    } else if (node.kind == Kind::kLeaf) {
      ++next_leaf_;
      if (leaf.are_booleans) pack(leaf.values, 1, made_.emplace_back());
      buffers[n_buffers++] = room_.place(leaf.are_booleans ? made_.back() : leaf.values);
      if (leaf.text.data) buffers[n_buffers++] = room_.place(leaf.text);
    } else if (node.kind == Kind::kStruct) {
      for (size_t i = 0; i < node.count; ++i) children.push_back(add(depth));
    } else {
      children.push_back(add(depth + 1));
      const Buffer& starts = leaf.lists[depth].starts;
      for (size_t other = first + 1; other < next_leaf_; ++other) {
        const Buffer& theirs = leaves_[other].lists[depth].starts;
        agree_ &= theirs.size == starts.size && !std::memcmp(theirs.data, starts.data, starts.size);
      }
      if (const void* offsets = offsets_of(node, starts)) buffers[n_buffers++] = offsets;
    }
    array = make(length, nulls, n_buffers, buffers.data(), children.size(), children.data());
    if (node.kind == Kind::kLeaf && leaf.words) {
      agree_ &= leaf.words->count() <= node.count;
      auto& own = buffers_.emplace_back();
      own = {nullptr, room_.place(leaf.words->ends), room_.place(leaf.words->text)};
      array.dictionary = &arrays_.emplace_back(make(leaf.words->count(), 0, 3, own.data()));
    }
    return &array;
  }

  const void* offsets_of(const Node& list, const Buffer& offsets) {
    const auto* const starts = reinterpret_cast<const int32_t*>(offsets.data);
    const size_t count = offsets.size / 4;
    if (list.kind == Kind::kList) return room_.place(offsets);
    if (list.kind == Kind::kLargeList) {
      std::copy_n(starts, count, made_.emplace_back().extend<int64_t>(count));
      return room_.place(made_.back());
    }
    for (size_t i = 0; i < count; ++i) agree_ &= size_t(starts[i]) == i * list.count;
    return nullptr;
  }

  // It counts the nulls.
  size_t add_validity(const Buffer& levels, uint8_t defined, const void*& validity) {
    if (!levels.size) return 0;
    const size_t nulls = levels.size - pack(levels, defined, made_.emplace_back());
    if (nulls) validity = room_.place(made_.back());
    return nulls;
  }

  // Sets a bit for each level that reaches `defined`, and counts those. Levels are under 128, so
  // adding to eight at once carries nothing over.
  static size_t pack(const Buffer& levels, uint8_t defined, Buffer& out) {
    constexpr uint64_t kOnes = 0x0101010101010101u, kGather = 0x0102040810204080u;
    uint8_t* const bits = out.extend<uint8_t>(levels.size / 8 + 1);
    size_t valid = 0, at = 0;
#ifdef __SSE2__
    __m128i counts = _mm_setzero_si128();
    for (const __m128i under = _mm_set1_epi8(defined - 1); at + 16 <= levels.size; at += 16) {
      const __m128i reach = _mm_cmpgt_epi8(load<__m128i>(levels.data + at), under);
      const uint16_t flags = static_cast<uint16_t>(_mm_movemask_epi8(reach));
      std::memcpy(bits + at / 8, &flags, 2);
      counts = _mm_add_epi64(counts, _mm_sad_epu8(reach, _mm_setzero_si128()));
    }
    valid = (counts[0] + counts[1]) / 255;
#endif
    for (; at < levels.size; at += 8) {
      uint64_t word = 0;
      if (levels.size - at >= 8) {
        word = load<uint64_t>(levels.data + at);
      } else {
        std::memcpy(&word, levels.data + at, levels.size - at);
      }
      const uint64_t flags = (word + kOnes * (128 - defined)) >> 7 & kOnes;
      bits[at / 8] = static_cast<uint8_t>(flags * kGather >> 56);
      valid += flags * kOnes >> 56;
    }
    return valid;
  }

  std::vector<Taken> leaves_;
  Room& room_;  // for as long as the constructor runs
  const Node* next_node_;
  size_t next_leaf_ = 0;
  bool agree_ = true;
  std::deque<Buffer> made_;
  std::deque<ArrowArray> arrays_;
  std::deque<std::array<const void*, 3>> buffers_;
  std::deque<std::vector<ArrowArray*>> children_;
};

class Columns {
 public:
  // The first node is the struct of all the columns.
  Columns(std::vector<Node> nodes, std::vector<Leaf> leaves, size_t rows)
      : nodes_(std::move(nodes)), leaves_(std::move(leaves)), rows_(rows) {
    size_t node = 0, leaf = 0;
    if (!fits(node, leaf, 0) || node != nodes_.size() || leaf != leaves_.size()) {
      throw std::invalid_argument("the nodes don't describe these leaves");
    }
  }

  // The next rows, for the caller to release in any case. Once it has declined, it always does.
  bool take(Io& io, size_t rows, Room& room, ArrowArray& out) {
    if (std::exchange(declined_, true) || !rows || rows > rows_)
      return false;  // also if `io` throws
    rows_ -= rows;
    std::vector<Taken> taken(leaves_.size());
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (!leaves_[i].take(io, rows, taken[i], room)) return false;
      if (!rows_ && !leaves_[i].has_ended()) return false;
    }
    declined_ = !Arrays::build(nodes_, std::move(taken), room, out);
    return !declined_;
  }

  // Each leaf's pages that start a row. No rows can be taken after this.
  bool find_starts(Io& io, int64_t largest, std::vector<std::vector<PageStart>>& out) {
    if (std::exchange(declined_, true)) return false;
    for (Leaf& leaf : leaves_) {
      if (!leaf.find_starts(io, rows_, largest, out.emplace_back())) return false;
    }
    return true;
  }

  // Passes over the first rows, before any are taken, given one of each leaf's starts.
  // If that fails, `take` declines.
  void enter(Io& io, size_t row, const std::vector<PageStart>& starts) {
    if (std::exchange(declined_, true) || row >= rows_ || starts.size() != leaves_.size()) return;
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (!leaves_[i].enter(io, starts[i], row)) return;
    }
    rows_ -= row;
    declined_ = false;
  }

 private:
  bool fits(size_t& next, size_t& leaf, size_t depth) const {
    if (next == nodes_.size() || leaf == leaves_.size()) return false;
    const Node& node = nodes_[next++];
    const LeafSpec& spec = leaves_[leaf].spec();
    if (node.defined > spec.present || spec.present >= 128) return false;
    if (node.kind == Kind::kLeaf || node.kind == Kind::kNulls) {
      ++leaf;
      return can_convert(spec.content, spec.stored, spec.width) && depth == spec.lists.size() &&
             (!depth || (spec.lists[0] && spec.lists.back() <= spec.present));
    }
    if (node.kind != Kind::kStruct) return depth < kMostLists && fits(next, leaf, depth + 1);
    for (size_t i = 0; i < node.count; ++i) {
      if (!fits(next, leaf, depth)) return false;
    }
    return node.count > 0;
  }

  std::vector<Node> nodes_;
  std::vector<Leaf> leaves_;
  size_t rows_;  // that are left
  bool declined_ = false;
};

}  // namespace ringfeed::parquet
