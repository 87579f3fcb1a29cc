// Centroid sums in fixed point. Integer additions commute, so atomics cost no determinism.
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
