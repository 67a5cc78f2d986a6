// Decodes one region of a baseline JPEG.
//
// Blocks before and beside the region are only stepped over, and not even that if a restart marker
// lies between. Those after it are never read.
#pragma once

#include "image/jpeg_block.h"
#include "image/jpeg_colour.h"
#include "image/jpeg_header.h"
#include "image/jpeg_idct.h"
#include "image/jpeg_plane.h"
#include "image/jpeg_scan.h"

namespace ringfeed::image::jpeg {

class Decoder {
 public:
  explicit Decoder(Isa isa) : isa_(isa) {}

  // False if the file is declined. `region` has pixels, and lies within the image.
  bool decode(const Header& header, Region region) {
    const Size mcus = header.mcus();
    const int64_t total = mcus.width * mcus.height;
    const int64_t interval = header.restart_interval ? header.restart_interval : total;
    if (!scan_.read(header.rest, ceil_div(total, interval)) || !build_tables(header)) return false;
    // A block takes two bits or more, so a file can't claim memory out of proportion to its size.
    if (total * header.components[0].across * header.components[0].down >
        4 * int64_t(scan_.size())) {
      return false;
    }
    columns_ = region.x;
    is_grey_ = header.count == 1;
    const Region wanted = lay_out(header, region);
    for (Block& block : queue_) std::fill_n(block.coefficients, 64, 0);
    queued_ = 0;
    const bool is_sound = read_mcus(wanted, mcus.width, interval);
    flush();
    return is_sound;
  }

  // Writes the decoded region's part of the image's row `y`. `out` is followed by slack.
  void write_row(int64_t y, uint8_t* out) {
    Channels channels{planes_[0].row(isa_, y, columns_), nullptr, nullptr};
    if (!is_grey_) {
      channels.cb = planes_[1].row(isa_, y, columns_);
      channels.cr = planes_[2].row(isa_, y, columns_);
    }
    to_rgb(isa_, channels, columns_.length(), out);
  }

 private:
  // One of the blocks of every MCU.
  struct Slot {
    const Codes* dc_codes;
    const AcTable* ac_table;
    uint16_t* dc;
    const uint16_t* quantiser;
    uint8_t* out;                        // for the first wanted MCU
    int64_t stride, to_right, to_below;  // to the next row, and to the neighbouring MCUs
  };

  // Blocks wait for their transform, which takes two at a time, and would stall on fresh stores.
  static constexpr int kQueue = 32;

  bool build_tables(const Header& header) {
    bool has_dc[4] = {};
    for (int c = 0; c < header.count; ++c) {
      const int dc = header.components[c].dc_table, ac = header.components[c].ac_table;
      if (!has_dc[dc] && !dc_codes_[dc].build(header.dc_tables[dc], 15)) return false;
      has_dc[dc] = true;
      if (!ac_tables_[ac]) ac_tables_[ac] = std::make_unique<AcTable>();
      if (!ac_tables_[ac]->build(header.ac_tables[ac])) return false;
    }
    return true;
  }

  // The MCUs of `length` pixels that `pixels` need, with the neighbour that interpolation takes.
  static Span mcus_under(Span pixels, int64_t length, int64_t count, bool interpolated) {
    const int64_t margin = interpolated ? 1 : 0;
    return {std::max<int64_t>(pixels.start - margin, 0) / length,
            std::min(ceil_div(pixels.stop + margin, length), count)};
  }

  // Makes room for the MCUs that `region` needs, and gives them.
  Region lay_out(const Header& header, Region region) {
    const Component* components = header.components;
    const Component* end = components + header.count;
    auto half_wide = [&](const Component& c) { return c.across < components[0].across; };
    auto half_high = [&](const Component& c) { return c.down < components[0].down; };
    const Size mcu = header.mcu(), mcus = header.mcus();
    const Span x =
        mcus_under(region.x, mcu.width, mcus.width, std::any_of(components, end, half_wide));
    const Span y =
        mcus_under(region.y, mcu.height, mcus.height, std::any_of(components, end, half_high));
    const Region covered{{x.start * mcu.width, x.stop * mcu.width},
                         {y.start * mcu.height, y.stop * mcu.height}};
    slot_count_ = 0;
    for (int c = 0; c < header.count; ++c) {
      const Component& component = components[c];
      Plane& plane = planes_[c];
      plane.place(header.size, covered, half_wide(component), half_high(component));
      for (int row = 0; row < component.down; ++row) {
        for (int column = 0; column < component.across; ++column) {
          slots_[slot_count_++] = {&dc_codes_[component.dc_table],
                                   ac_tables_[component.ac_table].get(),
                                   &dc_[c],
                                   header.quantisers[component.quantiser],
                                   plane.samples() + 8 * (row * plane.stride + column),
                                   plane.stride,
                                   8 * component.across,
                                   8 * component.down * plane.stride};
        }
      }
    }
    return {x, y};
  }

  bool read_mcus(Region wanted, int64_t width, int64_t interval) {
    int64_t at = 0, interval_stop = 0;
    for (int64_t y = wanted.y.start; y < wanted.y.stop; ++y) {
      const int64_t first = y * width + wanted.x.start, last = y * width + wanted.x.stop;
      for (int64_t next = first; next < last; next = at) {
        if (next >= interval_stop) {
          restart(scan_.interval(next / interval));
          at = next / interval * interval;
          interval_stop = at + interval;
        }
        const int64_t stop = std::min(last, interval_stop);
        if (!read_run<false>({at, next}, 0)) return false;
        if (!read_run<true>({next - first, stop - first}, y - wanted.y.start)) return false;
        at = stop;
      }
    }
    return true;
  }

  void restart(Bytes interval) {
    bits_ = Bits(interval.data);
    end_ = interval.data + interval.size;
    std::fill_n(dc_, 3, 0);
  }

  // Reads neighbouring MCUs. If `Keep`, `x` and `y` say where they lie among the wanted ones.
  template <bool Keep>
  bool read_run(Span x, int64_t y) {
    return compiled_for(isa_, [&]() RINGFEED_INLINE {
      Bits bits = bits_;  // a copy stays in registers
      for (int64_t column = x.start; column < x.stop; ++column) {
        if (Keep && queued_ + slot_count_ > kQueue) flush();
        for (const Slot* slot = slots_; slot < slots_ + slot_count_; ++slot) {
          int16_t* coefficients = nullptr;
          if constexpr (Keep) {
            Block& block = queue_[queued_++];
            block.quantiser = slot->quantiser;
            block.out = slot->out + y * slot->to_below + column * slot->to_right;
            block.stride = slot->stride;
            coefficients = block.coefficients;
          }
          if (!read_block<Keep>(bits, *slot->dc_codes, *slot->ac_table, *slot->dc, coefficients)) {
            return false;
          }
        }
        if (bits.is_past(end_)) return false;
      }
      bits_ = bits;
      return true;
    });
  }

  __attribute__((noinline)) void flush() {
    transform(isa_, queue_, queued_);
    queued_ = 0;
  }

  Isa isa_;
  Scan scan_;
  Codes dc_codes_[4];
  std::unique_ptr<AcTable> ac_tables_[4];
  Plane planes_[3];
  Span columns_;
  bool is_grey_ = false;
  Slot slots_[kMostBlocks];
  int slot_count_ = 0;

  Bits bits_;
  const uint8_t* end_ = nullptr;
  uint16_t dc_[3] = {};
  Block queue_[kQueue];
  int queued_ = 0;
};

}  // namespace ringfeed::image::jpeg
