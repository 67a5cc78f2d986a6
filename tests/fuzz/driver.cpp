// A small coverage-guided fuzzer for any target with libFuzzer's entry point. run.py starts it:
//   TARGET SEEDS_FILE CURRENT_FILE SEED RUNS SECONDS
// The same seeds and SEED give the same inputs. This file must be built without coverage.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace {

using Input = std::vector<uint8_t>;

constexpr size_t kEdges = 1 << 15, kMaxInput = 1 << 20;
constexpr int kHangSeconds = 20;

// It lies in a shared file, so the input is on disk however the process dies.
struct Current {
  uint64_t size;
  uint8_t data[kMaxInput];
};

alignas(8) uint8_t hits[kEdges];
uint8_t seen[kEdges];  // a bit for each power of two that an edge's hits have reached
uintptr_t previous;
uint64_t state;
volatile sig_atomic_t seconds_in_run;

size_t below(size_t bound) {  // SplitMix64
  state += 0x9E3779B97F4A7C15;
  uint64_t z = state;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return bound ? (z ^ z >> 31) % bound : 0;
}

size_t least(size_t a, size_t b) { return a < b ? a : b; }

// From 1 to `most`, and mostly short.
size_t length(size_t most) { return least(most, 1 + below(size_t{2} << below(11))); }

void mutate(Input& input, const Input& other, size_t longest) {
  static const uint64_t kNumbers[] = {
      0,      1,          2,          0x7F,       0x80,       0xFF,      0x100,      0x7FFF,
      0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 1ull << 62, INT64_MAX, 1ull << 63, UINT64_MAX};
  static const char kText[] = "0123456789.-+eE \t\r\n,;:\"'\\/[]{}=_";
  if (input.empty()) input.push_back(below(256));
  // Targets take their settings from the first bytes, so those get more than their share.
  const size_t at = below(below(8) ? input.size() : least(input.size(), 8));
  const size_t rest = input.size() - at, from = below(other.size());
  const size_t taken = length(other.size() - from);
  switch (below(13)) {
    case 0:
      input[at] ^= 1 << below(8);
      break;
    case 1:
      input[at] = below(256);
      break;
    case 2:
      input[at] += below(17) - 8;
      break;
    case 3:
      input[at] = kText[below(sizeof kText)];
      break;
    case 4:
      memcpy(&input[at], &kNumbers[below(16)], least(rest, 1 << below(4)));
      break;
    case 5:
      memset(&input[at], below(2) ? input[at] : below(256), length(rest));
      break;
    case 6:
      input.erase(input.begin() + at, input.begin() + at + length(rest));
      break;
    case 7:
      input.insert(input.begin() + at, length(longest), below(2) ? input[at] : 0xFF);
      break;
    case 8:
      input.insert(input.begin() + at, below(256));
      break;
    case 9:
      input.insert(input.begin() + at, other.data() + from, other.data() + from + taken);
      break;
    case 10:
      if (taken) memcpy(&input[at], &other[from], least(rest, taken));
      break;
    case 11: {
      const Input part(input.begin() + at, input.begin() + at + length(rest));
      input.insert(input.begin() + at, part.begin(), part.end());
      break;
    }
    default:
      input.resize(at);
      if (below(2)) input.insert(input.end(), other.begin() + from, other.end());
  }
  input.resize(least(input.size(), longest));
}

// Runs the target, and says whether it did anything new.
bool run(const Input& input, Current& current) {
  uint8_t* const exact = new uint8_t[input.size()];
  if (!input.empty()) {
    memcpy(exact, input.data(), input.size());
    memcpy(current.data, input.data(), input.size());
  }
  current.size = input.size();
  previous = 0;
  seconds_in_run = 0;
  LLVMFuzzerTestOneInput(exact, input.size());
  delete[] exact;
  bool is_new = false;
  for (size_t first = 0; first < kEdges; first += 8) {
    uint64_t word;
    memcpy(&word, hits + first, 8);
    for (size_t edge = first; word; ++edge, word >>= 8) {
      if (!hits[edge]) continue;
      const uint8_t bit = 1 << (31 - __builtin_clz(hits[edge]));
      is_new |= !(seen[edge] & bit);
      seen[edge] |= bit;
      hits[edge] = 0;
    }
  }
  return is_new;
}

void tick(int) {
  seconds_in_run = seconds_in_run + 1;
  if (seconds_in_run <= kHangSeconds) return;
  static const char kMessage[] = "one input has taken too much CPU time\n";
  _exit(write(2, kMessage, sizeof kMessage - 1) < 0 ? 4 : 3);
}

double cpu_seconds() { return static_cast<double>(clock()) / CLOCKS_PER_SEC; }

// Each seed is a u32 length and its bytes.
std::vector<Input> read_seeds(const char* path) {
  std::vector<Input> seeds;
  FILE* const file = fopen(path, "rb");
  if (!file) abort();
  for (uint32_t size; fread(&size, 4, 1, file);) {
    Input& seed = seeds.emplace_back(size);
    if (size > kMaxInput || (size && !fread(seed.data(), size, 1, file))) abort();
  }
  fclose(file);
  return seeds;
}

}  // namespace

// The compiler calls this from each of the target's blocks. Places are taken from the driver's
// own, so that they don't depend on where the program is loaded.
extern "C" void __sanitizer_cov_trace_pc() {
  const uintptr_t offset = uintptr_t(__builtin_return_address(0)) - uintptr_t(&hits);
  const uintptr_t place = offset * 0x9E3779B97F4A7C15 >> 49;
  uint8_t& count = hits[place ^ previous];
  count += count < 255;  // saturates with no branch, as this runs in every block
  previous = place >> 1;
}

int main(int count, char** arguments) {
  if (count != 6) return 2;
  std::vector<Input> corpus = read_seeds(arguments[1]);
  const int file = open(arguments[2], O_RDWR | O_CREAT, 0600);
  if (corpus.empty() || file < 0 || ftruncate(file, sizeof(Current))) return 2;
  void* const map = mmap(nullptr, sizeof(Current), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (map == MAP_FAILED) return 2;
  Current& current = *static_cast<Current*>(map);
  state = strtoull(arguments[3], nullptr, 10);
  const uint64_t most_runs = strtoull(arguments[4], nullptr, 10);
  const double most_seconds = atof(arguments[5]);

  signal(SIGPROF, tick);
  const itimerval each_second{{1, 0}, {1, 0}};
  setitimer(ITIMER_PROF, &each_second, nullptr);

  size_t longest = 4096;
  for (const Input& seed : corpus) {
    run(seed, current);
    if (2 * seed.size() > longest) longest = least(2 * seed.size(), kMaxInput);
  }
  uint64_t runs = 0;
  for (; runs < most_runs && (runs % 16 || cpu_seconds() < most_seconds); ++runs) {
    const Input& a = corpus[below(corpus.size())];
    const Input& b = corpus[below(corpus.size())];
    Input input = a.size() < b.size() ? a : b;  // short inputs run faster
    for (size_t edits = 1 + below(1 << below(4)); edits; --edits) {
      mutate(input, corpus[below(corpus.size())], longest);
    }
    if (run(input, current)) corpus.push_back(input);
  }
  size_t edges = 0;
  for (const uint8_t bits : seen) {
    if (bits) ++edges;
  }
  printf("%llu runs, %.1f CPU seconds, %zu edges, %zu inputs kept\n",
         static_cast<unsigned long long>(runs), cpu_seconds(), edges, corpus.size());
}
