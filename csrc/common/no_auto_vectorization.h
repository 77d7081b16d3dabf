// For sources whose loops are vectorized by hand. GCC would also vectorize the scalar ones over the
// entries of a row, which makes them more than twice as slow and lengthens the build.
#pragma once

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-tree-vectorize")
#endif
