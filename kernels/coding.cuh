// Coding a residual for the screen, one warp a vector. docs/exactness.md proves the bounds.
#ifndef IVFKIT_CODING_CUH
#define IVFKIT_CODING_CUH
#include "table.cuh"

constexpr int STEP_WORDS = 8;  // What one tensor-core instruction consumes.

struct Coded {
  float scale, squared, length, error;  // `length` and `error` are upper bounds.
};

// Calls `put(w, word)` for w below `words`, with the codes of `component(i)`, or zeros past the dimension.
template <typename Component, typename Put>
__device__ __forceinline__ Coded code_vector(const Table& table, int words, Component component, Put put) {
  const int lane = threadIdx.x % 32;
  float largest = 0.0f, squared = 0.0f, missed = 0.0f, scale = 1.0f;
  for (int i = lane; i < table.dim; i += 32) {
    const float value = component(i);
    largest = fmaxf(largest, fabsf(value));
    squared = __fmaf_rn(value, value, squared);
  }
  squared = warp_sum(squared);
  if (table.dense) {
    for (int w = lane; w < words; w += 32) put(w, w < table.dim ? __float_as_int(component(w)) : 0);
  } else {
    scale = fmaxf(warp_max(largest) / 127.0f, 0x1p-58f);
    const float inverse = 1.0f / scale;
    for (int w = lane; w < words; w += 32) {
      unsigned packed = 0;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const float value = 4 * w + byte < table.dim ? component(4 * w + byte) : 0.0f;
        const float code = rintf(value * inverse);
        const float left = __fmaf_rn(-scale, code, value);
        missed = __fmaf_rn(left, left, missed);
        packed |= (unsigned)((int)code & 0xff) << (8 * byte);
      }
      put(w, (int)packed);
    }
    missed = warp_sum(missed);
  }
  const float inflate = 1.0f + table.margin;
  return {scale, squared, sqrtf(squared) * inflate + table.length_floor, sqrtf(missed) * inflate + table.length_floor};
}

// Coded queries. Word w of entry p is `words[word_index(p, w)]`, so that a warp loads eight
// entries' share of one step as 256 consecutive bytes, already in fragment order.
struct Entries {
  int* words;
  float* terms;  // TERMS floats an entry
  long long capacity;

  static constexpr int GAIN = 0, ON_ERROR = 1, ON_LENGTH = 2, FLOOR = 3, WIDTH = 4, TERMS = 8;

  __device__ __forceinline__ long long word_index(int entry, int w) const {
    return (w / STEP_WORDS * capacity + entry) * STEP_WORDS + w % 4 * 2 + w / 4 % 2;
  }
};

__device__ __forceinline__ void code_query(const Table& table, const float* query, int cell, Entries entries, int entry) {
  const float* origin = table.origins + (long long)cell * table.dim;
  const int lane = threadIdx.x % 32;
  const bool is_ip = table.key == IP;
  const Coded coded = code_vector(
      table, (table.words + STEP_WORDS - 1) / STEP_WORDS * STEP_WORDS,
      [&](int i) { return is_ip ? query[i] : __fsub_rn(query[i], origin[i]); },
      [&](int w, int word) { entries.words[entries.word_index(entry, w)] = word; });

  float own = coded.squared, magnitude = coded.squared;
  if (is_ip) {
    own = magnitude = 0.0f;
    for (int i = lane; i < table.dim; i += 32) {
      own -= query[i] * origin[i];
      magnitude += fabsf(query[i] * origin[i]);
    }
    own = warp_sum(own), magnitude = warp_sum(magnitude);
  } else if (table.key == COSINE) {
    float largest = 0.0f;
    for (int i = lane; i < table.dim; i += 32) largest = fmaxf(largest, fabsf(query[i]));
    if (warp_max(largest) == 0.0f) magnitude = own += 1.0f;
  }
  if (lane == 0) {
    const float factor = is_ip ? -1.0f : -2.0f, slack = table.margin * magnitude;
    float* terms = entries.terms + (long long)entry * Entries::TERMS;
    terms[Entries::GAIN] = factor * coded.scale;
    terms[Entries::ON_ERROR] = factor * coded.length;
    terms[Entries::ON_LENGTH] = factor * coded.error;
    terms[Entries::FLOOR] = own - slack;
    terms[Entries::WIDTH] = slack + slack;
  }
}

#endif
