// Stand-ins that find Householder reflectors, multiply them out and apply them. The reflectors of a
// panel v act together as I - v t v^H, where t is a small triangle.
#include "plugins/cpu/linalg/stand_ins/stand_in.h"

namespace keyrail::cpu {
namespace {

bool IsWorthPanels(int64_t rows, int64_t reflectors) {
  return reflectors >= 48 && rows * reflectors >= 240 * 240;
}

template <typename T>
class Reflectors {
 public:
  // There is one in each column of v. They will act on a matrix that has `cols` columns.
  Reflectors(Submatrix<T> v, int64_t cols)
      : v_(v), slabs_(v.rows, v.cols, SlabWidth(v.cols)), memory_(width() * (v.cols + cols)) {}

  explicit operator bool() const { return static_cast<bool>(memory_); }
  lapack_int width() const { return slabs_.width(); }
  int64_t panels() const { return slabs_.panels(); }
  Submatrix<T> Panel(int64_t i) const { return slabs_.Panel(v_, i); }

  // Replaces a panel by its R and its reflectors.
  void Find(int64_t i, T* scales) const {
    const Submatrix<T> v = Panel(i);
    KEYRAIL_LAPACK(geqrt3_work)(LAPACK_COL_MAJOR, v.rows, v.cols, v.data, v.leading, Triangle(i),
                                width());
    for (int64_t j = 0; j < v.cols; ++j) scales[i * width() + j] = Triangle(i)[j * (width() + 1)];
  }

  void MakeTriangles(const T* scales) const {
    ShareTasks(panels(), [&](int64_t i) {
      const Submatrix<T> v = Panel(i);
      KEYRAIL_LAPACK(larft_work)(LAPACK_COL_MAJOR, 'F', 'C', v.rows, v.cols, v.data, v.leading,
                                 scales + i * width(), Triangle(i), width());
    });
  }

  // Applies panel i, which is now at `v`, to `count` columns of c from `col` on.
  void Apply(int64_t i, Submatrix<T> v, bool adjoint, Submatrix<T> c, int64_t col,
             int64_t count) const {
    c = c.Part(i * width(), col, c.rows, count);
    const char form = !adjoint ? 'N' : kIsComplex<T> ? 'C' : 'T';
    T* work = memory_.get() + (v_.cols + col) * width();
    KEYRAIL_LAPACK(larfb_work)(LAPACK_COL_MAJOR, 'L', form, 'F', 'C', c.rows, c.cols, v.cols,
                               v.data, v.leading, Triangle(i), width(), c.data, c.leading, work,
                               c.cols);
  }

 private:
  T* Triangle(int64_t i) const { return memory_.get() + i * width() * width(); }

  Submatrix<T> v_;
  Slabs slabs_;
  Spare<T> memory_;
};

// Each of these gives false if it has done nothing.

template <typename T>
bool Geqrf(Submatrix<T> a, T* scales) {
  const lapack_int count = std::min(a.rows, a.cols);
  if (!IsWorthPanels(a.rows, count)) return false;
  const Reflectors<T> reflectors(a.Cols(0, count), a.cols);
  if (!reflectors) return false;
  const Slabs slabs(a.rows, a.cols, reflectors.width());
  slabs.Sweep(
      [&](int64_t slab, int64_t panel) {
        reflectors.Apply(panel, reflectors.Panel(panel), /*adjoint=*/true, a, slabs.Start(slab),
                         slabs.Of(a, slab).cols);
      },
      [&](int64_t panel) { reflectors.Find(panel, scales); });
  return true;
}

template <typename T>
void SetToIdentity(Submatrix<T> a, int64_t begin, int64_t end) {
  for (int64_t col = begin; col < end; ++col) {
    std::fill_n(a.At(0, col), a.rows, 0);
    *a.At(col, col) = 1;
  }
}

// From the last panel to the first, so that each acts only on the columns from its own on.
template <typename T>
bool Ungqr(Submatrix<T> a, lapack_int count, const T* scales) {
  if (!IsWorthPanels(a.rows, count)) return false;
  const Reflectors<T> reflectors(a.Cols(0, count), a.cols);
  const int64_t width = reflectors.width();
  const Spare<T> moved(a.leading * width);
  if (!reflectors || !moved) return false;
  reflectors.MakeTriangles(scales);
  SetToIdentity(a, count, a.cols);
  for (int64_t i = reflectors.panels() - 1; i >= 0; --i) {
    const Submatrix<T> panel = reflectors.Panel(i);
    const Submatrix<T> v = {moved.get(), panel.rows, panel.cols, a.leading};
    for (int64_t j = 0; j < v.cols; ++j) std::copy_n(panel.At(0, j), v.rows, v.At(0, j));
    const int64_t start = i * width;
    const int64_t cols = a.cols - start;
    const int64_t tasks = cols <= width ? 1 : 2 * CeilDiv(cols, 4 * width);
    const int64_t each = CeilDiv(cols, 4 * tasks) * 4;
    ShareTasks(CeilDiv(cols, each), [&](int64_t task) {
      const int64_t col = start + task * each;
      SetToIdentity(a, col, std::min(col + each, start + v.cols));
      reflectors.Apply(i, v, /*adjoint=*/false, a, col, each);
    });
  }
  return true;
}

// From the left.
template <typename T>
bool Unmqr(Submatrix<T> v, const T* scales, bool adjoint, Submatrix<T> c) {
  if (!IsWorthPanels(v.rows, std::min(v.cols, c.cols))) return false;
  const Reflectors<T> reflectors(v, c.cols);
  if (!reflectors) return false;
  reflectors.MakeTriangles(scales);
  const int64_t each = EvenPart(c.cols, 2 * reflectors.width(), 4);
  ShareTasks(CeilDiv(c.cols, each), [&](int64_t task) {
    for (int64_t step = 0; step < reflectors.panels(); ++step) {
      const int64_t i = adjoint ? step : reflectors.panels() - 1 - step;
      reflectors.Apply(i, reflectors.Panel(i), adjoint, c, task * each, each);
    }
  });
  return true;
}

}  // namespace

#define KEYRAIL_GEQRF(name, T)                                                                     \
  extern "C" void __real_##name##_(Count, Count, T*, Count, T*, T*, Count, lapack_int&);           \
  extern "C" void __wrap_##name##_(Count m, Count n, T* a, Count lda, T* tau, T* work, Count size, \
                                   lapack_int& status) {                                           \
    if (size > 0 && Geqrf<T>({a, m, n, lda}, tau)) return ReportDone(work, size, status);          \
    __real_##name##_(m, n, a, lda, tau, work, size, status);                                       \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_GEQRF, geqrf, geqrf)

#define KEYRAIL_UNGQR(name, T)                                                                  \
  extern "C" void __real_##name##_(Count, Count, Count, T*, Count, T*, T*, Count, lapack_int&); \
  extern "C" void __wrap_##name##_(Count m, Count n, Count k, T* a, Count lda, T* tau, T* work, \
                                   Count size, lapack_int& status) {                            \
    if (size > 0 && Ungqr<T>({a, m, n, lda}, k, tau)) return ReportDone(work, size, status);    \
    __real_##name##_(m, n, k, a, lda, tau, work, size, status);                                 \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_UNGQR, orgqr, ungqr)

// The last two arguments are the lengths of the strings.
#define KEYRAIL_UNMQR(name, T)                                                                    \
  extern "C" void __real_##name##_(Letter, Letter, Count, Count, Count, T*, Count, T*, T*, Count, \
                                   T*, Count, lapack_int&, size_t, size_t);                       \
  extern "C" void __wrap_##name##_(Letter side, Letter form, Count m, Count n, Count k, T* a,     \
                                   Count lda, T* tau, T* c, Count ldc, T* work, Count size,       \
                                   lapack_int& status) {                                          \
    if (size > 0 && IsLetter(side, 'L') &&                                                        \
        Unmqr<T>({a, m, k, lda}, tau, !IsLetter(form, 'N'), {c, m, n, ldc})) {                    \
      return ReportDone(work, size, status);                                                      \
    }                                                                                             \
    __real_##name##_(side, form, m, n, k, a, lda, tau, c, ldc, work, size, status, 1, 1);         \
  }
KEYRAIL_FOR_EACH_TYPE(KEYRAIL_UNMQR, ormqr, unmqr)

}  // namespace keyrail::cpu
