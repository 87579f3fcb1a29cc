// Sums in which no addition rounds, so that atomics cost no determinism.
#include "table.cuh"

// One warp a row. `sums` is (groups, limbs, dim + 1); the last column holds the weight.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_rows(const float* rows, int count, int dim, const double* weights, const int* labels, const int* previous,
         double scale, double base, int limbs, long long* sums) {
  const long long row = thread_number() / 32;
  if (row >= count || (previous && previous[row] == labels[row])) return;
  const double factor = weights ? scale * weights[row] : scale;
  const auto add = [&](int group, int limb, int column, long long digit) {
    atomicAdd(reinterpret_cast<unsigned long long*>(sums) + ((long long)group * limbs + limb) * (dim + 1) + column,
              (unsigned long long)digit);
  };
  for (int column = threadIdx.x % 32; column <= dim; column += 32) {
    double rest = column < dim ? __dmul_rn(rows[row * dim + column], factor) : factor;
    for (int limb = 0; limb < limbs && rest != 0.0; ++limb) {
      const long long digit = __double2ll_rn(rest);
      add(labels[row], limb, column, digit);
      if (previous) add(previous[row], limb, column, -digit);
      rest = (rest - (double)digit) * base;
    }
  }
}

// Run twice: to find the largest term, as `figures[2]`, and then to add the terms' two parts to the first two.
extern "C" __global__ void __launch_bounds__(THREADS)
steady_sum(const float* values, const double* weights, long long count, int headroom, int adding, double* figures) {
  // Non-negative doubles order like their bits.
  unsigned long long* largest_bits = reinterpret_cast<unsigned long long*>(figures + 2);
  const int exponent = adding ? (int)(*largest_bits >> 52) - 1022 : 0;
  const double shift = ldexp(1.5, exponent + headroom), fine_shift = ldexp(shift, headroom - 52);
  double largest = 0.0, coarse = 0.0, fine = 0.0;
  for (long long i = thread_number(); i < count; i += (long long)gridDim.x * THREADS) {
    const double term = __dmul_rn(values[i], weights ? weights[i] : 1.0), rounded = term + shift - shift;
    largest = fmax(largest, term), coarse += rounded, fine += term - rounded + fine_shift - fine_shift;
  }
  largest = across_lanes(WHOLE_WARP, 16, 1, largest, [](double a, double b) { return fmax(a, b); });
  coarse = warp_sum(coarse), fine = warp_sum(fine);
  if (threadIdx.x % 32) return;
  if (adding) atomicAdd(figures, coarse), atomicAdd(figures + 1, fine);
  else atomicMax(largest_bits, (unsigned long long)__double_as_longlong(largest));
}
