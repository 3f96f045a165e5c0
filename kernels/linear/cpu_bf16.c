/* out = x @ weight.T in float32, for weights stored as bfloat16 and widened in registers.
 *
 * A panel holds 2 * LANES output columns. For each input it has one vector of words: column j in the low half of
 * word j, and column LANES + j in the high half. Each sum runs over the inputs in order, whatever the batch.
 */
#include <stdint.h>

/* TILE_ROWS * 2 sums, two weights and one input must fit in the vector registers. */
#if defined(__AVX512F__)
enum { LANES = 16, TILE_ROWS = 12 };
#elif defined(__AVX__)
enum { LANES = 8, TILE_ROWS = 6 };
#else
enum { LANES = 4, TILE_ROWS = 6 };
#endif
/* A block of inputs stays in the L2 cache while all panels stream past it. */
enum { BLOCK_ROWS = 120, BLOCK_FLOATS = BLOCK_ROWS * 1024, PREFETCH_BYTES = 4096 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

int panel_lanes(void) { return LANES; }

/* Inlined with a constant `rows`, so that the sums live in registers. `x` is [depth, rows]. */
static inline __attribute__((always_inline)) void tile(
    int rows, const float *x, const words *panel, int64_t depth, float *out, int64_t columns, int continues) {
    floats low[12], high[12];
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        low[row] = continues ? *(floats *)(out + row * columns) : (floats){0};
        high[row] = continues ? *(floats *)(out + row * columns + LANES) : (floats){0};
    }
    for (int64_t k = 0; k < depth; k++) {
        __builtin_prefetch((const char *)(panel + k) + PREFETCH_BYTES, 0, 2);
        floats low_weights = (floats)(panel[k] << 16), high_weights = (floats)(panel[k] & 0xFFFF0000u);
#pragma GCC unroll 12
        for (int row = 0; row < rows; row++) {
            low[row] += low_weights * x[k * rows + row];
            high[row] += high_weights * x[k * rows + row];
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < rows; row++) {
        *(floats *)(out + row * columns) = low[row];
        *(floats *)(out + row * columns + LANES) = high[row];
    }
}

static void any_tile(
    int rows, const float *x, const words *panel, int64_t depth, float *out, int64_t columns, int continues) {
#define ROWS(n) case n: if (n <= TILE_ROWS) tile(n, x, panel, depth, out, columns, continues); break;
    switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12) }
}

void multiply(const float *x, const words *panels, float *out, int64_t rows, int64_t width, int64_t num_panels,
              int num_threads) {
    const int64_t columns = num_panels * 2 * LANES;
#pragma omp parallel num_threads(num_threads)
    for (int64_t top = 0; top < rows; top += BLOCK_ROWS) {
        float block[BLOCK_FLOATS];
        const int64_t height = min(BLOCK_ROWS, rows - top), most_depth = BLOCK_FLOATS / height;
        for (int64_t left = 0; left < width; left += most_depth) {
            const int64_t depth = min(most_depth, width - left);
            for (int64_t first = 0; first < height; first += TILE_ROWS) {
                const int64_t count = min(TILE_ROWS, height - first);
                for (int64_t row = 0; row < count; row++)
                    for (int64_t k = 0; k < depth; k++)
                        block[first * depth + k * count + row] = x[(top + first + row) * width + left + k];
            }
            /* A static schedule gives a thread the same panels in every round, so no barrier is needed. */
#pragma omp for schedule(static) nowait
            for (int64_t panel = 0; panel < num_panels; panel++)
                for (int64_t first = 0; first < height; first += TILE_ROWS)
                    any_tile(min(TILE_ROWS, height - first), block + first * depth, panels + panel * width + left,
                             depth, out + (top + first) * columns + panel * 2 * LANES, columns, left > 0);
        }
    }
}
