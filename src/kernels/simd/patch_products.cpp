#include "kernels/simd/patch_products.h"

#include "kernels/simd/panels.h"
#include "kernels/simd/quads.h"
#include "kernels/simd/windows.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int64_t;

// It follows each tile, so that the wait for the result's memory overlaps the next products.
template <int Vectors>
SLIPSTREAM_INLINE void finish_pixels(const PatchProduct& product, const Spot* pixels,
                                     int64_t count) {
  const int64_t pitch = product.shape.groups * product.shape.outputs;
  const int64_t corner = product.first_pixel * pitch + product.first_channel;
  SLIPSTREAM_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int lanes = v + 1 < Vectors ? kLanes : static_cast<int>(product.channels - v * kLanes);
    const Finish finish = product.finishes[v];
    for (int64_t r = 0; r < count; ++r) {
      finish.write(corner + pixels[r].index * pitch + v * kLanes,
                   load(product.sums + (pixels[r].index * Vectors + v) * kLanes), lanes);
    }
  }
}

// Where a tile has more rows than there are pixels, the last is computed again and dropped.
template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_pixels(const PatchProduct& product, const Pass& pass, int64_t begin,
                                       int64_t end) {
  constexpr int64_t kWidth = Vectors * kLanes;
  const int64_t pitch = product.shape.groups * product.shape.outputs;
  const int64_t corner = product.first_pixel * pitch + product.first_channel;
  const bool finishes = pass.is_last && product.shape.channels_last;
  for (; begin < end; begin += Rows) {
    const Spot* pixels = pass.pixels + begin;
    const int64_t count = end - begin;
    product.ahead.advance();
    Vec sums[Rows][Vectors];
    const float* scalars[Rows];
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      scalars[r] = product.patch + pixels[min<int64_t>(r, count - 1)].offset;
      SLIPSTREAM_UNROLL
      for (Vec& sum : sums[r]) sum = Vec{};
    }
    for (const Run* run = pass.runs; run != pass.end; ++run) {
      const float* weights = product.weights + run->term * kWidth;
      int64_t at = run->offset;
      const int64_t stop = at + run->length;
      const auto take = [&](int steps) __attribute__((always_inline)) {
        SLIPSTREAM_UNROLL
        for (int i = 0; i < steps; ++i, weights += kWidth) {
          Vec factors[Vectors];
          SLIPSTREAM_UNROLL
          for (int v = 0; v < Vectors; ++v) factors[v] = load(weights + v * kLanes);
          SLIPSTREAM_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Vec scalar = broadcast(scalars[r][at + i]);
            SLIPSTREAM_UNROLL
            for (int v = 0; v < Vectors; ++v) accumulate(sums[r][v], scalar, factors[v]);
          }
        }
        asm("" : "+r"(at));  // or the compiler keeps an address for each row
      };
      for (; at + 4 <= stop; at += 4) take(4);
      for (; at != stop; ++at) take(1);
    }
    if (finishes && pass.is_first && count >= Rows && product.channels == kWidth) {
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Finish finish = product.finishes[v];
        SLIPSTREAM_UNROLL
        for (int r = 0; r < Rows; ++r) {
          finish.write(corner + pixels[r].index * pitch + v * kLanes, sums[r][v]);
        }
      }
      continue;
    }
    SLIPSTREAM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (r == count) break;
      float* kept = product.sums + pixels[r].index * kWidth;
      SLIPSTREAM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store(kept + v * kLanes, pass.is_first ? sums[r][v] : sums[r][v] + load(kept + v * kLanes));
      }
    }
    if (finishes) finish_pixels<Vectors>(product, pixels, min<int64_t>(count, Rows));
  }
}

template <int Vectors = kPanelVectors>
void multiply_pass(const PatchProduct& product, const Pass& pass) {
  if constexpr (Vectors > 1) {
    if (product.channels <= (Vectors - 1) * kLanes)
      return multiply_pass<Vectors - 1>(product, pass);
  }
  constexpr int kRows = Vectors == 1 ? 8 : 6;
  // Up to two tiles of four rows leave at most one row idle.
  const int64_t short_tiles = (kRows - pass.count % kRows) % kRows / (kRows - 4);
  const int64_t tall = round_up(max<int64_t>(pass.count - 4 * short_tiles, 0), kRows);
  multiply_pixels<kRows, Vectors>(product, pass, 0, min(tall, pass.count));
  if (tall < pass.count) multiply_pixels<4, Vectors>(product, pass, tall, pass.count);
}

template <int Outputs>
[[gnu::noinline]] void dot_pixels(const PatchProduct& product, const Pass& pass) {
  constexpr int kRows = Outputs == 1       ? 6
                        : Outputs == 2     ? 4
                        : kRegisters == 32 ? 4
                        : Outputs == 3     ? 3
                                           : 2;
  const int64_t depth = product.shape.inputs * taps_of(product.shape);
  for (int64_t begin = 0; begin < pass.count; begin += kRows) {
    const Spot* pixels = pass.pixels + begin;
    const int64_t count = min<int64_t>(pass.count - begin, kRows);
    Vec sums[kRows][4] = {};
    const float* inputs[kRows];
    SLIPSTREAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      inputs[r] = product.patch + pixels[min<int64_t>(r, count - 1)].offset;
    }
    for (const Run* run = pass.runs; run != pass.end; ++run) {
      const float* weights = product.weights + run->term;
      int64_t at = run->offset;
      const int64_t stop = at + run->length;
      const auto take = [&](int lanes) __attribute__((always_inline)) {
        Vec factors[Outputs];
        SLIPSTREAM_UNROLL
        for (int c = 0; c < Outputs; ++c) factors[c] = load_up_to(weights + c * depth, lanes);
        SLIPSTREAM_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec input = load_up_to(inputs[r] + at, lanes);
          SLIPSTREAM_UNROLL
          for (int c = 0; c < Outputs; ++c) accumulate(sums[r][c], input, factors[c]);
        }
      };
      for (; at + kLanes <= stop; at += kLanes, weights += kLanes) take(kLanes);
      if (at != stop) take(static_cast<int>(stop - at));
    }
    SLIPSTREAM_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r == count) break;
      const Quad totals = sum_lanes_of_four(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
      const Vec repeated = join_quads([&](int /*quad*/) { return totals; });
      float* kept = product.sums + pixels[r].index * kLanes;
      store(kept, pass.is_first ? repeated : repeated + load(kept));
    }
    if (pass.is_last && product.shape.channels_last) finish_pixels<1>(product, pixels, count);
  }
}

}  // namespace

Passes::Passes(const ConvolutionShape& shape, int64_t pixels, int64_t teams)
    : inputs_(shape.inputs),
      longest_(kLongestSum * (takes_dots(shape) ? kLanes : 1)),
      piece_(even_piece(inputs_, longest_, 16)),
      most_pixels_(pixels),
      most_taps_(taps_of(shape)),
      most_runs_(teams * most_taps_ * divide_up(inputs_, piece_)) {}

int64_t Passes::floats() const {
  const int64_t bytes = (most_pixels_ + most_taps_) * sizeof(Spot) + most_runs_ * sizeof(Run) +
                        (most_runs_ + most_pixels_) * sizeof(Pass);
  return divide_up(bytes, sizeof(float));
}

void Passes::list(const Patch& patch, float* room) {
  Spot* taps = reinterpret_cast<Spot*>(room);
  Spot* pixels = taps + most_taps_;
  Run* runs = reinterpret_cast<Run*>(pixels + most_pixels_);
  begin_ = end_ = reinterpret_cast<Pass*>(runs + most_runs_);
  Team team = patch.first_team();
  do {
    Spot* const next = patch.list_pixels(team, pixels);
    *end_ = {pixels, next - pixels, runs, runs, true, false};
    runs = list_runs(taps, patch.list_taps(team, taps), runs);
    end_++->is_last = true;
    pixels = next;
  } while (patch.advance(team));
}

// Adds to the pass at `end_`, and starts another whenever that is full.
Run* Passes::list_runs(const Spot* tap, const Spot* last, Run* to) {
  for (int64_t summed = 0; tap != last; ++tap) {
    for (int64_t c = 0; c < inputs_; c += piece_) {
      const Run run{tap->offset + c, tap->index * inputs_ + c, min(piece_, inputs_ - c)};
      if (summed + run.length > longest_) {
        end_[1] = {end_->pixels, end_->count, to, to, false, false};
        ++end_;
        summed = 0;
      }
      if (summed > 0 && to[-1].offset + to[-1].length == run.offset &&
          to[-1].term + to[-1].length == run.term) {
        to[-1].length += run.length;
      } else {
        *to++ = run;
      }
      summed += run.length;
      end_->end = to;
    }
  }
  return to;
}

void Passes::multiply(const PatchProduct& product) const {
  constexpr void (*kDots[])(const PatchProduct&, const Pass&) = {dot_pixels<1>, dot_pixels<2>,
                                                                 dot_pixels<3>, dot_pixels<4>};
  const auto run = takes_dots(product.shape) ? kDots[product.channels - 1] : multiply_pass<>;
  for (const Pass* pass = begin_; pass != end_; ++pass) run(product, *pass);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
