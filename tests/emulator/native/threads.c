/* Runs a grid: one block at a time, and one thread at a time until it ends or reaches a barrier.
 *
 * A thread that waits keeps a stack of its own, so a barrier is an ordinary call in the kernel.
 */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "device.h"

/* Not a power of two, or the tops of all stacks would compete for the same lines of the cache. */
#define STACK_SIZE ((2ul << 20) + 4096 + 320)
#define SAVED_REGISTERS 6

enum meeting { RUNNING, BLOCK_BARRIER, WARP_BARRIER, EXCHANGE, BALLOT };

struct launch *launch;
struct thread *current;
struct clocks clocks;

static struct thread threads[MOST_THREADS];
static u32 thread_count, block_index[3];
static u32 ready[MOST_THREADS], ready_count; /* the last one runs next */
static u32 waiting_lanes[MOST_THREADS / WARP_SIZE], waiting_for_block;
static u8 *stacks;
static u32 stacks_in_use;
static void *host_stack_pointer;
static u64 random_state;

/* Saves the registers that a call must preserve on this stack, and resumes another (x86-64). */
void switch_stacks(void **save, void *resume);
__asm__(".text\n.globl switch_stacks\n.hidden switch_stacks\nswitch_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

void fail(enum fault fault, u32 line, const char *format, ...) {
    char *message = launch->message;
    int used = sprintf(message, "block (%u, %u, %u), thread (%u, %u, %u): ", block_index[0],
                       block_index[1], block_index[2], current->index[0], current->index[1],
                       current->index[2]);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof launch->message - used, format, arguments);
    va_end(arguments);
    launch->fault = fault;
    launch->fault_line = line;
    switch_stacks(&current->stack_pointer, host_stack_pointer);
    __builtin_unreachable();
}

void ptx_trap(u32 line) { fail(TRAP, line, "the kernel trapped, or failed an assertion"); }

/* ---- Whose turn it is ---- */

static u32 random_below(u32 bound) {
    random_state = random_state * 6364136223846793005ul + 1442695040888963407ul;
    return (random_state >> 32) * bound >> 32;
}

/* Leaves `items` as they are, reverses them or shuffles them, as the launch asks. */
static void arrange(u32 *items, u32 count) {
    if (launch->order == FORWARD) return;
    u32 swaps = launch->order == REVERSE ? count / 2 : count;
    for (u32 i = 0; i < swaps; i++) {
        u32 j = launch->order == REVERSE ? count - 1 - i : i + random_below(count - i);
        u32 item = items[i];
        items[i] = items[j];
        items[j] = item;
    }
}

static void open_block_barrier(void) {
    clocks.block_synced = ++clocks.now;
    waiting_for_block = ready_count = 0;
    for (u32 i = thread_count; i--;) {
        if (threads[i].meeting != BLOCK_BARRIER) continue;
        threads[i].meeting = RUNNING;
        ready[ready_count++] = i;
    }
    arrange(ready, ready_count);
}

static u32 lanes_of_warp(u32 warp) {
    u32 count = thread_count - warp * WARP_SIZE;
    return count >= WARP_SIZE ? ~0u : (1u << count) - 1;
}

/* No thread can run: that is the end of the block, unless one is still waiting. */
static void end_block(void) {
    for (struct thread *thread = threads; thread < threads + thread_count; thread++) {
        if (thread->meeting == RUNNING) continue;
        current = thread;
        if (thread->meeting == BLOCK_BARRIER)
            fail(BAD_BARRIER, thread->line, "only %u of the block's %u threads reach this barrier",
                 waiting_for_block, thread_count);
        fail(BAD_BARRIER, thread->line, "some lanes of the mask %#x never reach this %s",
             thread->mask, thread->meeting == WARP_BARRIER ? "barrier" : "shuffle or vote");
    }
    switch_stacks(&current->stack_pointer, host_stack_pointer);
}

static struct thread *next_thread(void) {
    if (!ready_count) {
        /* On a card, a block's barrier does not wait for threads that have ended. */
        if (waiting_for_block && !launch->check_barriers) open_block_barrier();
        else end_block();
    }
    return &threads[ready[--ready_count]];
}

/* The bottom of every stack. A thread that ends hands its stack to the next, if that is new. */
static void run_threads(void) {
    for (;;) {
        if (launch->kernel->local_size) memset(current->local, POISON, launch->kernel->local_size);
        launch->kernel->run_thread();
        drop_pending_copies();
        struct thread *ended = current;
        current = next_thread();
        if (current->stack_pointer) switch_stacks(&ended->stack_pointer, current->stack_pointer);
    }
}

static void *new_stack(void) {
    /* It looks as if `run_threads` was about to be called when `switch_stacks` left it. */
    void **top = (void **)(stacks + ++stacks_in_use * STACK_SIZE);
    top[-2] = run_threads;
    return top - 2 - SAVED_REGISTERS;
}

static inline void let_others_run(void) {
    struct thread *self = current;
    current = next_thread();
    if (current == self) return;
    switch_stacks(&self->stack_pointer, current->stack_pointer ?: new_stack());
}

/* ---- Barriers, shuffles and votes ---- */

void ptx_block_barrier(u32 line) {
    current->meeting = BLOCK_BARRIER;
    current->line = line;
    if (++waiting_for_block == thread_count) open_block_barrier();
    let_others_run();
}

#define EACH_LANE(lane, mask) \
    for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

/* From now on, each lane of `mask` sees what any of them has written or has been shown. */
static void synchronise_lanes(u32 warp, u32 mask) {
    clocks.now++;
    if (mask == lanes_of_warp(warp)) {
        clocks.warp_synced[warp] = clocks.now;
        return;
    }
    u32(*synced)[WARP_SIZE] = &clocks.lane_synced[warp * WARP_SIZE];
    u32 merged[WARP_SIZE] = {0};
    EACH_LANE(lane, mask)
        for (u32 other = 0; other < WARP_SIZE; other++)
            if (merged[other] < synced[lane][other]) merged[other] = synced[lane][other];
    EACH_LANE(lane, mask) merged[lane] = clocks.now;
    EACH_LANE(lane, mask) memcpy(synced[lane], merged, sizeof merged);
}

/* All lanes of `mask` wait somewhere. If it is for the same thing, this lets them go on. */
static void open_meeting(enum meeting meeting, u32 warp, u32 mask) {
    struct thread *lanes = &threads[warp * WARP_SIZE];
    EACH_LANE(lane, mask) if (lanes[lane].meeting != meeting || lanes[lane].mask != mask) return;
    if (meeting == WARP_BARRIER) { /* shuffles and votes do not order memory */
        synchronise_lanes(warp, mask);
    } else if (meeting == EXCHANGE) {
        EACH_LANE(lane, mask) {
            u32 source = lanes[lane].source_lane;
            lanes[lane].received = mask >> source & 1 ? lanes[source].offered : ~0ul;
        }
    } else {
        u32 votes = 0;
        EACH_LANE(lane, mask) votes |= lanes[lane].offered << lane;
        EACH_LANE(lane, mask) lanes[lane].received = votes;
    }
    waiting_lanes[warp] &= ~mask;
    u32 count = __builtin_popcount(mask), place = ready_count += count;
    EACH_LANE(lane, mask) {
        lanes[lane].meeting = RUNNING;
        ready[--place] = lanes[lane].number;
    }
    arrange(ready + place, count);
}

static inline u64 meet(enum meeting meeting, u32 mask, u32 line) {
    struct thread *self = current;
    if (!(mask >> self->lane & 1))
        fail(BAD_BARRIER, line, "lane %u is not in its own mask, %#x", self->lane, mask);
    self->meeting = meeting;
    self->mask = mask &= lanes_of_warp(self->warp);
    self->line = line;
    if (((waiting_lanes[self->warp] |= 1u << self->lane) & mask) == mask)
        open_meeting(meeting, self->warp, mask);
    let_others_run();
    return self->received;
}

static inline u64 exchange(u64 value, u32 source_lane, u32 mask, u32 line) {
    current->offered = value;
    current->source_lane = source_lane;
    return meet(EXCHANGE, mask, line);
}

void ptx_warp_barrier(u32 mask, u32 line) { meet(WARP_BARRIER, mask, line); }

u32 ptx_ballot(u32 predicate, u32 mask, u32 line) {
    current->offered = predicate;
    return meet(BALLOT, mask, line);
}

u64 ptx_shuffle(enum shuffle mode, u32 value, u32 operand, u32 bounds, u32 mask, u32 line) {
    int lane = current->lane, step = operand & 31, segment = bounds >> 8 & 31;
    int limit = (lane & segment) | (bounds & 31 & ~segment);
    int source = mode == SHUFFLE_UP     ? lane - step
                 : mode == SHUFFLE_DOWN ? lane + step
                 : mode == SHUFFLE_BFLY ? lane ^ step
                                        : (lane & segment) | (step & ~segment);
    u64 in_range = mode == SHUFFLE_UP ? source >= limit : source <= limit;
    return in_range << 32 | (u32)exchange(value, in_range ? source : lane, mask, line);
}

/* Lane 4 i + k holds A[i][k] and B[k][i], and the sums of row i in columns 2 k and 2 k + 1. */
void ptx_mma_m8n8k4(f64 a, f64 b, f64 sums[2], u32 line) {
    u32 row = current->lane / 4, first_column = current->lane % 4 * 2;
    for (u32 k = 0; k < 4; k++) {
        u64 left = exchange(AS(u64, a), 4 * row + k, ~0u, line);
        for (u32 j = 0; j < 2; j++) {
            u64 right = exchange(AS(u64, b), 4 * (first_column + j) + k, ~0u, line);
            sums[j] = __builtin_fma(AS(f64, left), AS(f64, right), sums[j]);
        }
    }
}

/* ---- The grid ---- */

u32 ptx_special(enum special_register name, int axis) {
    switch (name) {
    case TID: return current->index[axis];
    case NTID: return launch->block[axis];
    case CTAID: return block_index[axis];
    case NCTAID: return launch->grid[axis];
    case LANEID: return current->lane;
    case WARPID: return current->warp;
    case ACTIVEMASK: return lanes_of_warp(current->warp);
    default: return launch->dynamic_shared_size;
    }
}

static void unravel(u32 number, const u32 shape[3], u32 index[3]) {
    index[0] = number % shape[0];
    index[1] = number / shape[0] % shape[1];
    index[2] = number / shape[0] / shape[1];
}

static void run_block(u32 number) {
    unravel(number, launch->grid, block_index);
    begin_shared_block();
    for (u32 i = 0; i < thread_count; i++) {
        threads[i].stack_pointer = NULL;
        threads[i].meeting = BLOCK_BARRIER; /* a block starts as if from a barrier */
    }
    open_block_barrier();
    clocks.block_began = clocks.now;
    stacks_in_use = 0;
    current = next_thread();
    switch_stacks(&host_stack_pointer, new_stack());
}

EXPORT void ptx_launch(struct launch *request) {
    launch = request;
    const struct kernel *kernel = launch->kernel;
    if (!stacks)
        stacks = mmap(NULL, MOST_THREADS * STACK_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (clocks.now >> 31) { /* long before the count could wrap */
        memset(&clocks, 0, sizeof clocks);
        forget_shared_accesses();
    }
    for (u32 i = 0; i < kernel->parameter_count; i++) {
        struct parameter parameter = kernel->parameters[i];
        memcpy(kernel->constants + parameter.offset, launch->arguments[i], parameter.size);
    }
    launch->fault = NO_FAULT;
    random_state = launch->seed;
    begin_global_accesses();

    thread_count = launch->block[0] * launch->block[1] * launch->block[2];
    u8 *locals = malloc((u64)thread_count * kernel->local_size);
    for (u32 i = 0; i < thread_count; i++) {
        threads[i].number = i;
        threads[i].lane = i % WARP_SIZE;
        threads[i].warp = i / WARP_SIZE;
        threads[i].local = locals + (u64)i * kernel->local_size;
        unravel(i, launch->block, threads[i].index);
    }
    memset(waiting_lanes, 0, sizeof waiting_lanes);

    u32 block_count = launch->grid[0] * launch->grid[1] * launch->grid[2];
    u32 *blocks = malloc(block_count * sizeof *blocks);
    for (u32 i = 0; i < block_count; i++) blocks[i] = i;
    arrange(blocks, block_count);
    for (u32 i = 0; i < block_count && !launch->fault; i++) run_block(blocks[i]);

    for (current = threads; current < threads + thread_count; current++) drop_pending_copies();
    free(blocks);
    free(locals);
}
