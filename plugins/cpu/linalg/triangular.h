// Triangular factors of one matrix, on threads.
#pragma once

#include "plugins/cpu/linalg/routines.h"

namespace keyrail::cpu {

// As getrf. The status is positive if the matrix is singular.
template <typename T>
lapack_int FactorLu(Submatrix<T> a, lapack_int* pivots);

// Replaces b by the solution, for a square matrix that FactorLu has factored.
template <typename T>
void SolveLu(Submatrix<T> lu, const lapack_int* pivots, Submatrix<T> b);

// As potrf for the lower triangle. What is above the diagonal is spoiled.
template <typename T>
lapack_int FactorCholesky(Submatrix<T> a);

// Unlike trtrs, it does not leave a singular system as it is.
template <typename T>
void SolveTriangle(Submatrix<T> a, bool lower, bool unit_diagonal, Submatrix<T> b);

}  // namespace keyrail::cpu
