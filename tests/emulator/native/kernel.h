/* What a kernel that was translated from PTX may use. `line` is always a line of the PTX. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

/* No address that a kernel sees is a host address. Each state space has a window of its own, so a
 * generic address says which space it belongs to, and `cvta` changes nothing. */
#define WINDOW_SIZE 0x1000000u
#define SHARED_START (1 * WINDOW_SIZE)
#define LOCAL_START (2 * WINDOW_SIZE)
#define CONSTANT_START (3 * WINDOW_SIZE)

struct parameter {
    u32 offset, size;
};

/* Each translated kernel exports one of these, under the name `kernel`. */
struct kernel {
    void (*run_thread)(void);
    u8 *constants; /* the parameters, then the module's tables */
    u32 constant_size, local_size, static_shared_size;
    u32 parameter_count;
    const struct parameter *parameters;
};

enum special_register { TID, NTID, CTAID, NCTAID, LANEID, WARPID, ACTIVEMASK, DYNAMIC_SMEM_SIZE };
enum shuffle { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX };
enum rounding { ROUND_RN = 0, ROUND_RM = 0x400, ROUND_RP = 0x800, ROUND_RZ = 0xc00 };

#pragma GCC visibility push(default)

u32 ptx_special(enum special_register name, int axis);
void ptx_trap(u32 line) __attribute__((noreturn));

/* A load gives the host address of the bytes, once it has checked the access. */
const void *ptx_load_global(u64 address, u32 size, u32 line);
const void *ptx_load_shared(u32 address, u32 size, u32 line);
const void *ptx_load_generic(u64 address, u32 size, u32 line);
void ptx_store_global(u64 address, u32 size, u64 value, u32 line);
void ptx_store_shared(u32 address, u32 size, u64 value, u32 line);
void ptx_store_generic(u64 address, u32 size, u64 value, u32 line);
void *ptx_atomic(u64 address, u32 size, u32 line);
void ptx_require_aligned(u64 address, u32 size, u32 line);
void ptx_copy_local(u32 target, u32 source, u32 size);

void ptx_copy_async(u32 target, u64 source, u32 size, u32 source_size, u32 line);
void ptx_commit_copies(void);
void ptx_wait_for_copies(u32 groups_left_pending);

void ptx_block_barrier(u32 line);
void ptx_warp_barrier(u32 mask, u32 line);
u32 ptx_ballot(u32 predicate, u32 mask, u32 line);
/* Bit 32 of the result says whether the source lane was in range. */
u64 ptx_shuffle(enum shuffle mode, u32 value, u32 lane, u32 bounds, u32 mask, u32 line);
void ptx_mma_m8n8k4(f64 a, f64 b, f64 sums[2], u32 line);

f32 ptx_flush_denormal(f32 x);
u64 ptx_float_to_integer(f64 x, int bits, int is_signed);
u32 ptx_permute_bytes(u32 low, u32 high, u32 selectors);
u64 ptx_reverse_bits(u64 x, int bits);
u64 ptx_extract_bits(u64 x, u8 start, u8 length, int bits, int is_signed);
u64 ptx_insert_bits(u64 field, u64 x, u8 start, u8 length);
int fesetround(int mode);

#pragma GCC visibility pop

/* Registers are unsigned integers of their width. These read or write one as a float. */
#define AS(type, reg) (*(type *)&(reg))
#define FROM_BITS(type, bits) (((union { u64 integer; type number; }){bits}).number)

/* Keeps the compiler from moving arithmetic on a register across a change of rounding mode. */
#define PIN(reg) __asm__ volatile("" : "+m"(reg))
