// The plan of a batch, and its columns as they grow.
#pragma once

#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "json/json_text.h"

namespace ringfeed::json {

enum class Kind {
  kNull,
  kBool,
  kInt,
  kUint,
  kFloat,
  kString,
  kJson,
  kList,
  kFixedList,
  kMap,
  kStruct,
  kText,  // a string, or the text of a number or a bool
};

// One Arrow array of a batch.
struct Node {
  Kind kind;
  size_t size;    // a number's bytes, or a fixed list's items. A 2-byte float is stored in 4
  bool declared;  // the user chose the type, so floats round and a string takes any value's text
  std::string name;
  std::vector<int> children;  // a map has one: a struct of a string and the value

  std::string key{};      // the name in quotes and a colon, if that needs no escape
  uint64_t key_word = 0;  // its first eight bytes
  std::unordered_map<std::string_view, size_t> places{};  // of the children, by name
  size_t width = 0;                                       // of one slot in Column::values
  uint64_t most = 0;                                      // an integer's largest value

  bool has_bytes() const {
    return kind == Kind::kString || kind == Kind::kText || kind == Kind::kJson;
  }
  bool has_offsets() const { return has_bytes() || kind == Kind::kList || kind == Kind::kMap; }
};

// A tree of nodes. The first is the row, and a child comes after its parent.
class Plan {
 public:
  Plan(std::vector<Node> nodes, bool selective, bool bare = false)
      : nodes_(std::move(nodes)), selective_(selective), bare_(bare) {
    require(!nodes_.empty() && nodes_[0].kind == Kind::kStruct);
    std::vector<bool> used(nodes_.size());
    for (size_t id = nodes_.size(); id--;) {
      Node& node = nodes_[id];
      for (size_t place = 0; place < node.children.size(); ++place) {
        const size_t child = node.children[place];
        require(child > id && child < nodes_.size() && !used[child]);
        used[child] = true;
        node.places.emplace(nodes_[child].name, place);
      }
      prepare(node);
    }
  }
  Plan(const Plan&) = delete;  // `places` holds views of the names

  const Node& operator[](size_t id) const { return nodes_[id]; }
  size_t size() const { return nodes_.size(); }
  bool selective() const { return selective_; }  // a row's other keys are left out on purpose
  bool bare() const { return bare_; }  // a line is no object, but the first column's value

 private:
  static void require(bool holds) {
    if (!holds) throw std::invalid_argument("the nodes don't describe an Arrow schema");
  }

  void prepare(Node& node) const {
    const Kind kind = node.kind;
    const size_t size = node.size;
    if (std::none_of(node.name.begin(), node.name.end(), is_special)) {
      node.key = '"' + node.name + "\":";
      node.key_word = word_at(reinterpret_cast<Text>((node.key + "     ").data()));
    }
    if (kind != Kind::kStruct) {
      const bool has_items = kind == Kind::kList || kind == Kind::kFixedList || kind == Kind::kMap;
      require(node.children.size() == (has_items ? 1 : 0));
    }
    if (kind == Kind::kMap) {
      const Node& entry = nodes_[node.children[0]];
      require(entry.kind == Kind::kStruct && entry.children.size() == 2);
      require(nodes_[entry.children[0]].kind == Kind::kString);
    }
    if (node.has_offsets()) node.width = 4;
    if (kind == Kind::kBool) node.width = 1;
    if (kind == Kind::kInt || kind == Kind::kUint || kind == Kind::kFloat) {
      require(size == 1 || size == 2 || size == 4 || size == 8);
      node.width = kind == Kind::kFloat ? std::max<size_t>(size, 4) : size;
      const size_t value_bits = kind == Kind::kInt ? 8 * size - 1 : 8 * size;
      node.most = UINT64_MAX >> (64 - value_bits);
    }
  }

  std::vector<Node> nodes_;
  bool selective_, bare_;
};

struct Column {
  size_t length = 0;
  Buffer values;  // numbers, offsets, or a byte for each bool
  Buffer bytes;
  std::vector<uint32_t> nulls;  // their indices, ascending

  size_t offset(size_t index) const {
    int32_t offset;
    std::memcpy(&offset, values.data + 4 * index, 4);
    return offset;
  }
};

}  // namespace ringfeed::json
