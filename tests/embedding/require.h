// Assertions for tests in plain C.
#ifndef KEYRAIL_TESTS_EMBEDDING_REQUIRE_H_
#define KEYRAIL_TESTS_EMBEDDING_REQUIRE_H_

#include <stdio.h>
#include <stdlib.h>

#include "keyrail/keyrail.h"

static inline void require(int holds, const char* what, int line) {
  if (holds) return;
  (void)fprintf(stderr, "line %d: %s\n", line, what);
  abort();
}

static inline void require_ok(const KrError* error, int line) {
  if (error) require(0, error->message, line);
}

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define REQUIRE_OK(call) require_ok(call, __LINE__)

#endif  // KEYRAIL_TESTS_EMBEDDING_REQUIRE_H_
