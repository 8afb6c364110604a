// Attention's scores, with a row for each key and a column for each query. A vector then holds
// several queries, and a softmax needs nothing across its lanes.
//
// The matrices are float32 or float64, and have dense rows with room for whole vectors, as in
// gathered.h. So do the runs that have an element for each query.
#pragma once

#include "libs/loops/matrix.h"

namespace keyrail::loops {

struct Weighing {
  double scale;
  Matrix added;  // To the last rows of the scores. It may have none.
};

// Turns each column into the softmax of scale * scores + added, or into zeros if all of those are
// -inf. Writes what it took off before exp, which is then 0, and the sum of the exponentials.
void WeighColumns(const Matrix& scores, const Weighing& weighing, void* largest, void* totals);
// The same weights, from the logarithm of what they are divided by.
void WeighColumnsBy(const Matrix& scores, const Weighing& weighing, const void* log_totals);

// Takes the gradient of the weights to that of the scores. `expected` is the sum of each column of
// weights * slopes, or null.
void ThroughWeights(const Matrix& slopes, const Matrix& weights, double scale,
                    const void* expected);

// Of what is added to scores, the rows before `begin` are zeros. The rows from `end` on are -inf,
// or more than `gap` below the largest in their columns.
struct AddedRows {
  int64_t begin;
  int64_t end;
};
AddedRows FindAddedRows(const Matrix& added, double gap);

}  // namespace keyrail::loops
