// The stand-in for laed3, which joins two halves in the divide and conquer for a tridiagonal
// matrix. It finds the eigenvectors of diag(poles) + rho w w^T, and multiplies the halves' own by
// them.
#include <cmath>

#include "plugins/cpu/linalg/stand_ins/stand_in.h"

// Root i, from 1, of the secular equation, and its distance from each pole.
extern "C" void slaed4_(const lapack_int& n, const lapack_int& i, const float* poles,
                        const float* weights, float* gaps, const float& rho, float& root,
                        lapack_int& status);
extern "C" void dlaed4_(const lapack_int& n, const lapack_int& i, const double* poles,
                        const double* weights, double* gaps, const double& rho, double& root,
                        lapack_int& status);

namespace keyrail::cpu {
namespace {

template <typename T>
struct Join {
  // Gives false if it has done nothing.
  bool Run(lapack_int& status) const {
    if (count() < 2 * kColumnsPerTask) return false;
    const Spare<T> columns(int64_t{count()} * Tasks());
    if (!columns) return false;
    status = FindRoots();
    if (status != 0) return true;
    ShareColumns([&](int64_t task, int64_t begin, int64_t end) {
      RefitWeights(begin, end, columns.get() + task * count());
    });
    ShareColumns([&](int64_t task, int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) MakeVector(q.At(0, j), columns.get() + task * count());
    });
    // The lower half goes first, since it overwrites no row that the upper one needs.
    const lapack_int upper_terms = kinds[0] + kinds[1];
    MultiplyHalf(q.Below(upper_rows), halves + int64_t{upper_rows} * upper_terms,
                 q.Rows(kinds[0], kinds[1] + kinds[2]));
    MultiplyHalf(q.Rows(0, upper_rows), halves, q.Rows(0, upper_terms));
    return true;
  }

  lapack_int count() const { return q.cols; }
  int64_t Tasks() const { return std::min<int64_t>(count() / kColumnsPerTask, 64); }

  template <typename Body>
  void ShareColumns(const Body& body) const {
    ShareTasks(Tasks(),
               [&](int64_t i) { body(i, i * count() / Tasks(), (i + 1) * count() / Tasks()); });
  }

  // Leaves pole i - root j in q(i, j).
  lapack_int FindRoots() const {
    const auto find = std::get<kPrecision<T>>(std::tuple(&slaed4_, &dlaed4_));
    std::atomic<lapack_int> failure = 0;
    ShareColumns([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) {
        lapack_int status = 0;
        find(count(), j + 1, poles, weights, q.At(0, j), rho, roots[j], status);
        if (status != 0) failure = status;
      }
    });
    return failure;
  }

  // The weights for which the rounded roots are exact. Only those give orthogonal vectors.
  void RefitWeights(int64_t begin, int64_t end, T* products) const {
    for (int64_t i = begin; i < end; ++i) products[i] = *q.At(i, i);
    for (int64_t j = 0; j < count(); ++j) {
      for (int64_t i = begin; i < end; ++i) {
        if (i != j) products[i] *= *q.At(i, j) / (poles[i] - poles[j]);
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      weights[i] = std::copysign(std::sqrt(-products[i]), weights[i]);
    }
  }

  // In place of a root's distances from the poles.
  void MakeVector(T* column, T* spare) const {
    for (int64_t i = 0; i < count(); ++i) spare[i] = weights[i] / column[i];
    const T norm =
        std::get<kPrecision<T>>(std::tuple(&cblas_snrm2, &cblas_dnrm2))(count(), spare, 1);
    for (int64_t i = 0; i < count(); ++i) column[i] = spare[order[i] - 1] / norm;
  }

  void MultiplyHalf(Submatrix<T> to, T* half, Submatrix<T> terms) const {
    const Submatrix<T> copy = {work, terms.rows, terms.cols, terms.rows};
    if (terms.rows == 0) {
      for (int64_t j = 0; j < to.cols; ++j) std::fill_n(to.At(0, j), to.rows, 0);
      return;
    }
    ShareColumns([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) std::copy_n(terms.At(0, j), terms.rows, copy.At(0, j));
    });
    MultiplyInTiles<T>(to, 1, {half, to.rows, terms.rows, to.rows}, CblasNoTrans, copy,
                       CblasNoTrans, 0);
  }

  static constexpr int64_t kColumnsPerTask = 24;

  Submatrix<T> q;  // The result, with a column for each root.
  lapack_int upper_rows;
  T* roots;
  T rho;
  const T* poles;
  T* weights;
  // The halves' vectors, sorted into those with only upper rows, with both, and with only lower
  // ones. `kinds` counts these, and `order` gives the pole of each, from 1.
  T* halves;
  const lapack_int* kinds;
  const lapack_int* order;
  T* work;
};

}  // namespace

#define KEYRAIL_LAED3(name, T)                                                                  \
  extern "C" void __real_##name##_(Count, Count, Count, T*, T*, Count, T&, T*, T*, lapack_int*, \
                                   lapack_int*, T*, T*, lapack_int&);                           \
  extern "C" void __wrap_##name##_(Count k, Count n, Count n1, T* d, T* q, Count ldq, T& rho,   \
                                   T* poles, T* q2, lapack_int* order, lapack_int* kinds, T* w, \
                                   T* work, lapack_int& status) {                               \
    const Join<T> join = {{q, n, k, ldq}, n1, d, rho, poles, w, q2, kinds, order, work};        \
    if (join.Run(status)) return;                                                               \
    __real_##name##_(k, n, n1, d, q, ldq, rho, poles, q2, order, kinds, w, work, status);       \
  }
KEYRAIL_LAED3(slaed3, float)
KEYRAIL_LAED3(dlaed3, double)

}  // namespace keyrail::cpu
