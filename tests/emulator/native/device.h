/* What the parts of the simulated device share. One launch runs at a time. */

#pragma once

#include "kernel.h"

#define EXPORT __attribute__((visibility("default")))
#define WARP_SIZE 32
#define MOST_THREADS 1024
#define POISON 0xff /* fresh memory holds this byte, so that a float in it is NaN */

/* device.py mirrors these enumerations and `struct launch`. */
enum fault { NO_FAULT, BAD_ADDRESS, UNINITIALISED, READ_ONLY, RACE, BAD_BARRIER, TRAP };
enum order { FORWARD, REVERSE, SHUFFLED };

struct launch {
    /* What to run. */
    const struct kernel *kernel;
    void **arguments;
    u32 grid[3], block[3], dynamic_shared_size;
    /* How to run it. */
    u32 order, seed, log_loads;
    u32 check_global_reads, check_shared_reads, check_races, check_barriers, check_single_stores;
    /* What happened. */
    u32 fault, fault_line;
    char message[256];
    u64 traffic;
    u32 touched_count;
    u32 *touched; /* the allocations used: twice the number, plus one for a write */
    u64 load_count;
    struct logged_load *loads;
};

struct thread {
    void *stack_pointer; /* null until the thread first stops at a barrier */
    u32 number, lane, warp, index[3];
    u8 *local;
    /* The barrier, shuffle or vote at which it waits. */
    u32 meeting, mask, line, source_lane;
    u64 offered, received;
};

/* Time is a count of the barriers that have opened and the blocks that have begun. */
struct clocks {
    u32 now, block_began, block_synced;
    u32 warp_synced[MOST_THREADS / WARP_SIZE]; /* the last barrier that held the whole warp */
    u32 lane_synced[MOST_THREADS][WARP_SIZE];  /* barriers of part of a warp, by thread and lane */
};

extern struct launch *launch;
extern struct thread *current;
extern struct clocks clocks;

/* threads.c: ends the launch, and has Python raise. */
void fail(enum fault fault, u32 line, const char *format, ...)
    __attribute__((noreturn, cold, format(printf, 3, 4)));

/* global.c */
void begin_global_accesses(void);
void *global_atomic(u64 address, u32 size, u32 line);
void log_load(u64 address, u32 size, u32 line);
const void *read_global(u64 address, u32 size, u32 line);

/* shared.c */
void begin_shared_block(void);
void forget_shared_accesses(void);
void drop_pending_copies(void);
void *shared_atomic(u32 address, u32 size, u32 line);

static inline void require_aligned(u64 address, u32 size, u32 line) {
    if (address & (size - 1))
        fail(BAD_ADDRESS, line, "a misaligned access of %u bytes, at %#lx", size, address);
}

/* Copies the low `size` bytes of `value`, with no call to memcpy. */
static inline void put_value(void *place, u32 size, u64 value) {
    if (size == 8) *(u64 *)place = value;
    else if (size == 4) *(u32 *)place = value;
    else if (size == 2) *(u16 *)place = value;
    else *(u8 *)place = value;
}
