#include "kernels/resample.h"

#include "kernels/scratch.h"
#include "kernels/simd/vec.h"

namespace slipstream::kernels::SLIPSTREAM_ISA {
namespace {

using std::int32_t;
using std::int64_t;

constexpr int32_t kScattered = -1;

SLIPSTREAM_INLINE IntVec load_indices(const int32_t* from) {
  IntVec indices;
  __builtin_memcpy(&indices, from, sizeof indices);
  return indices;
}

// Lane i of the result is lane indices[i] of `value`.
SLIPSTREAM_INLINE Vec permute(Vec value, IntVec indices) {
#if defined(__clang__)
  Vec picked;
  SLIPSTREAM_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = value[indices[lane]];
  return picked;
#else
  return __builtin_shuffle(value, indices);
#endif
}

template <class T, class Share>
SLIPSTREAM_INLINE T blend(T first, T second, Share share) {
  return first * (1 - share) + second * share;
}

// Writes `count` floats, from `value(at, lanes)`.
template <class Value>
SLIPSTREAM_INLINE void write_floats(float* to, int64_t count, Value value) {
  if (count < kLanes) {
    return store_first(to, value(0, static_cast<int>(count)), static_cast<int>(count));
  }
  for (int64_t at = 0; at + kLanes < count; at += kLanes) store(to + at, value(at, kLanes));
  store(to + count - kLanes, value(count - kLanes, kLanes));
}

SLIPSTREAM_INLINE void copy_floats(const float* from, int64_t count, float* to) {
  write_floats(to, count, [=](int64_t at, int lanes) { return load_up_to(from + at, lanes); });
}

SLIPSTREAM_INLINE void blend_floats(const float* first, const float* second, float share,
                                    int64_t count, float* to) {
  write_floats(to, count, [=](int64_t at, int lanes) {
    return blend(load_up_to(first + at, lanes), load_up_to(second + at, lanes), share);
  });
}

// For each vector of the result, where one vector of the input that holds all its samples starts.
// The last vector overlaps the one before it.
void find_sources(const SampleTable& columns, int32_t* starts) {
  for (int64_t next = 0; next < columns.count; next += kLanes) {
    const int64_t at = min(next, columns.count - kLanes);
    int32_t lowest = static_cast<int32_t>(columns.length) - kLanes;
    int32_t highest = 0;
    for (int64_t i = at; i < at + kLanes; ++i) {
      const int32_t second = columns.second != nullptr ? columns.second[i] : columns.first[i];
      lowest = min(lowest, min(columns.first[i], second));
      highest = max(highest, max(columns.first[i], second));
    }
    *starts++ = lowest >= 0 && highest - lowest < kLanes ? lowest : kScattered;
  }
}

// The columns around the middle of the result that are a plain copy, as in a padding.
struct Copied {
  int64_t begin = 0;
  int64_t end = 0;
};

Copied find_copied(const SampleTable& columns) {
  if (columns.second != nullptr) return {};
  Copied copied{columns.count / 2, columns.count / 2 + 1};
  const auto follows = [&](int64_t at) { return columns.first[at] == columns.first[at - 1] + 1; };
  while (copied.begin > 0 && follows(copied.begin)) --copied.begin;
  while (copied.end < columns.count && follows(copied.end)) ++copied.end;
  return copied;
}

// A row whose columns are single floats. Without `starts` they are taken one by one.
template <bool Blends>
void resample_floats(const SampleTable& table, const int32_t* starts, const float* from,
                     float* to) {
  const SampleTable columns = table;
  const auto one_by_one = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int64_t i = at; i < at + count; ++i) {
      const float first = from[columns.first[i]];
      to[i] = Blends ? blend(first, from[columns.second[i]], columns.share[i]) : first;
    }
  };
  if (starts == nullptr) return one_by_one(0, columns.count);
  for (int64_t next = 0; next < columns.count; next += kLanes) {
    const int64_t at = min(next, columns.count - kLanes);
    const int32_t start = *starts++;
    if (start == kScattered) {
      one_by_one(at, kLanes);
      continue;
    }
    const Vec source = load(from + start);
    Vec value = permute(source, load_indices(columns.first + at) - start);
    if constexpr (Blends) {
      value = blend(value, permute(source, load_indices(columns.second + at) - start),
                    load(columns.share + at));
    }
    store(to + at, value);
  }
}

// A row whose columns have `inner` floats each.
template <bool Blends>
void resample_pixels(SampleTable columns, int64_t inner, const float* from, float* to) {
  int64_t i = 0;
  if (inner < kLanes) {
    // Each vector runs on into the next columns, which are written later.
    const auto lanes = static_cast<int>(inner);
    for (; i * inner + kLanes <= columns.count * inner; ++i) {
      Vec value = load_first(from + columns.first[i] * inner, lanes);
      if constexpr (Blends) {
        value = blend(value, load_first(from + columns.second[i] * inner, lanes), columns.share[i]);
      }
      store(to + i * inner, value);
    }
  }
  for (; i < columns.count; ++i) {
    const float* first = from + columns.first[i] * inner;
    if constexpr (Blends) {
      blend_floats(first, from + columns.second[i] * inner, columns.share[i], inner,
                   to + i * inner);
    } else {
      copy_floats(first, inner, to + i * inner);
    }
  }
}

class Resampler {
 public:
  explicit Resampler(const ResampleWork& work)
      : work_(work),
        width_(work.columns.count * work.inner),
        keeps_columns_(work.columns.length == 1 && work.columns.count == 1 &&
                       work.columns.second == nullptr) {
    const int64_t kept = work.rows.second != nullptr && !keeps_columns_ ? width_ : 0;
    kept_[0].data = scratch_floats(2 * kept + divide_up(work.columns.count, kLanes));
    kept_[1].data = kept_[0].data + kept;
    if (work.inner > 1 || work.columns.count < kLanes) return;
    const Copied copied = find_copied(work.columns);
    if (4 * (copied.end - copied.begin) >= 3 * work.columns.count) {
      copied_ = copied;
      return;
    }
    starts_ = reinterpret_cast<int32_t*>(kept_[1].data + kept);
    find_sources(work.columns, starts_);
  }

  void write_rows(int64_t begin, int64_t end) {
    const SampleTable& rows = work_.rows;
    int64_t top = begin / rows.count * rows.length;
    int64_t row = begin % rows.count;
    int64_t previous = -1;
    for (float* to = work_.to + begin * width_; begin < end; ++begin, to += width_) {
      const int64_t first = top + rows.first[row];
      if (rows.second != nullptr) {
        const int64_t second = top + rows.second[row];
        const float* upper = resampled(first, second);
        blend_floats(upper, resampled(second, first), rows.share[row], width_, to);
      } else if (first == previous) {
        copy_floats(to - width_, width_, to);
      } else {
        resample_row(first, to);
      }
      previous = first;
      if (++row < rows.count) continue;
      row = 0;
      top += rows.length;
    }
  }

 private:
  struct Kept {
    float* data = nullptr;
    int64_t row = -1;
  };

  SLIPSTREAM_INLINE void resample_row(int64_t row, float* to) const {
    const SampleTable& columns = work_.columns;
    const float* from = work_.from + row * columns.length * work_.inner;
    const bool blends = columns.second != nullptr;
    if (copied_.end != 0) {
      for (int64_t i = 0; i < copied_.begin; ++i) to[i] = from[columns.first[i]];
      copy_floats(from + columns.first[copied_.begin], copied_.end - copied_.begin,
                  to + copied_.begin);
      for (int64_t i = copied_.end; i < columns.count; ++i) to[i] = from[columns.first[i]];
    } else if (work_.inner == 1) {
      (blends ? resample_floats<true> : resample_floats<false>)(columns, starts_, from, to);
    } else {
      (blends ? resample_pixels<true> : resample_pixels<false>)(columns, work_.inner, from, to);
    }
  }

  // A row of the input with its columns resampled. The row `other` stays where it is.
  const float* resampled(int64_t row, int64_t other) {
    if (keeps_columns_) return work_.from + row * width_;
    for (const Kept& kept : kept_) {
      if (kept.row == row) return kept.data;
    }
    Kept& spare = kept_[kept_[0].row == other ? 1 : 0];
    resample_row(spare.row = row, spare.data);
    return spare.data;
  }

  const ResampleWork& work_;
  int64_t width_;
  bool keeps_columns_;
  Kept kept_[2];
  Copied copied_;
  int32_t* starts_ = nullptr;
};

}  // namespace

void resample(const ResampleWork& work, int64_t begin, int64_t end) {
  Resampler(work).write_rows(begin, end);
}

}  // namespace slipstream::kernels::SLIPSTREAM_ISA
