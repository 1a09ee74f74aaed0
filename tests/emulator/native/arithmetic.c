/* The instructions that are more than an expression in C, and products summed in one chain. */

#include <math.h>

#include "device.h"

f32 ptx_flush_denormal(f32 x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

/* `x` is a whole number. Those out of range are clamped. */
u64 ptx_float_to_integer(f64 x, int bits, int is_signed) {
    u64 largest = ~0ul >> (64 - bits + is_signed), smallest = is_signed ? ~largest : 0;
    if (isnan(x)) return bits == 64 ? 1ul << 63 : 0;
    if (x >= (f64)largest) return largest;
    if (x <= (f64)(s64)smallest) return smallest;
    return x < 0 ? (u64)(s64)x : (u64)x;
}

u32 ptx_permute_bytes(u32 low, u32 high, u32 selectors) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        u32 selector = selectors >> 4 * i, byte = bytes >> 8 * (selector & 7) & 0xff;
        if (selector & 8) byte = byte & 0x80 ? 0xff : 0; /* spreads the sign */
        result |= byte << 8 * i;
    }
    return result;
}

u64 ptx_reverse_bits(u64 x, int bits) {
    u64 result = 0;
    for (int i = 0; i < bits; i++) result |= (x >> i & 1) << (bits - 1 - i);
    return result;
}

static u64 low_bits(int count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

u64 ptx_extract_bits(u64 x, u8 start, u8 length, int bits, int is_signed) {
    if (!length) return 0;
    int end = start + length < bits ? start + length : bits;
    u64 fill = is_signed && x >> (end - 1) & 1 ? ~0ul : 0;
    if (start >= bits) return fill;
    u64 mask = low_bits(end - start);
    return (x >> start & mask) | (fill & ~mask);
}

u64 ptx_insert_bits(u64 field, u64 x, u8 start, u8 length) {
    if (start >= 64) return x;
    u64 mask = low_bits(length) << start;
    return (x & ~mask) | (field << start & mask);
}

/* Adds A B to C for stacks in C order, one FMA after another along the inner dimension. */
#define CHAINED_PRODUCT(type, typed_fma)                                                        \
    EXPORT void ptx_chained_product_##type(const type *restrict a, const type *restrict b,      \
                                           type *restrict c, u64 count, u64 m, u64 n, u64 k) {  \
        for (u64 member = 0; member < count; member++, a += m * k, b += k * n, c += m * n)      \
            for (u64 i = 0; i < m; i++)                                                         \
                for (u64 p = 0; p < k; p++)                                                     \
                    for (u64 j = 0; j < n; j++)                                                 \
                        c[i * n + j] = typed_fma(a[i * k + p], b[p * n + j], c[i * n + j]);     \
    }
CHAINED_PRODUCT(f32, fmaf)
CHAINED_PRODUCT(f64, fma)
