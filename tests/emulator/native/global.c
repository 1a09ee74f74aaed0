/* Global memory: its bounds, which of its bytes hold a value, and the traffic of a launch.
 *
 * A device address is an allocation's number, shifted, plus an offset. Allocations thus lie many
 * gigabytes apart, and an index that leaves one never lands in another.
 */

#include <stdlib.h>
#include <string.h>

#include "device.h"

/* memory.py has the same two numbers. */
#define OFFSET_BITS 35
#define ALLOCATIONS (1u << 18)
#define SECTOR_SIZE 32

struct sector {
    u32 initialised;    /* a bit for each byte */
    u32 stored;         /* likewise, for the last launch that wrote it */
    u32 last_launch[2]; /* that read it, and that wrote it */
};

struct allocation {
    u8 *data;
    struct sector *sectors;
    u64 size;
    u32 read_only, last_launch[2];
};

/* coalescing.py mirrors this. */
struct logged_load {
    u64 address;
    u32 size, line, thread, converged_at;
};

static struct allocation allocations[ALLOCATIONS];
static u32 launch_number, touched[2 * ALLOCATIONS];
static u64 load_capacity;
static int has_read_poison; /* in this launch */

/* ---- For kernels ---- */

void begin_global_accesses(void) {
    launch_number++;
    has_read_poison = 0;
    launch->traffic = launch->touched_count = launch->load_count = 0;
    launch->touched = touched;
}

static inline u64 offset_of(u64 address) { return address & ((1ul << OFFSET_BITS) - 1); }

static inline u32 bits_of_bytes(u64 offset, u32 size) {
    return ((1ul << size) - 1) << offset % SECTOR_SIZE;
}

static void __attribute__((cold)) fail_bounds(u64 address, u32 size, int writes, u32 line) {
    const char *verb = writes ? "write" : "read";
    u64 nearest = (address + (1ul << (OFFSET_BITS - 1))) >> OFFSET_BITS;
    if (nearest >= ALLOCATIONS || !allocations[nearest].data)
        fail(BAD_ADDRESS, line, "a %s at %#lx, which is not device memory, or was freed", verb,
             address);
    fail(BAD_ADDRESS, line, "a %s of %u bytes out of bounds, at byte %ld of an allocation of %lu",
         verb, size, (s64)(address - (nearest << OFFSET_BITS)), allocations[nearest].size);
}

/* Checks an access, and notes that the launch uses the allocation. */
static inline struct allocation *reach(u64 address, u32 size, int writes, u32 line) {
    u64 number = address >> OFFSET_BITS;
    if (number >= ALLOCATIONS || offset_of(address) + size > allocations[number].size)
        fail_bounds(address, size, writes, line);
    struct allocation *allocation = &allocations[number];
    if (allocation->last_launch[writes] != launch_number) {
        if (writes && allocation->read_only) fail(READ_ONLY, line, "a write to a read-only input");
        allocation->last_launch[writes] = launch_number;
        touched[launch->touched_count++] = 2 * number + writes;
    }
    return allocation;
}

static inline void count_traffic(struct sector *sector, int writes) {
    if (sector->last_launch[writes] == launch_number) return;
    sector->last_launch[writes] = launch_number;
    launch->traffic += SECTOR_SIZE;
}

static inline void require_initialised(struct allocation *allocation, u64 offset, u32 size,
                                       u32 line) {
    struct sector *sector = &allocation->sectors[offset / SECTOR_SIZE];
    if (!(bits_of_bytes(offset, size) & ~sector->initialised)) return;
    has_read_poison = 1;
    if (launch->check_global_reads)
        fail(UNINITIALISED, line,
             "a read of uninitialised global memory, at byte %lu of an allocation of %lu", offset,
             allocation->size);
}

void log_load(u64 address, u32 size, u32 line) {
    if (launch->load_count == load_capacity) {
        load_capacity = 2 * load_capacity + 1024;
        launch->loads = realloc(launch->loads, load_capacity * sizeof *launch->loads);
    }
    u32 warp_synced = clocks.warp_synced[current->warp];
    u32 converged_at = warp_synced > clocks.block_synced ? warp_synced : clocks.block_synced;
    launch->loads[launch->load_count++] =
        (struct logged_load){address, size, line, current->number, converged_at};
}

/* The bytes must lie in one sector, as those of an aligned access do. */
const void *read_global(u64 address, u32 size, u32 line) {
    struct allocation *allocation = reach(address, size, 0, line);
    u64 offset = offset_of(address);
    require_initialised(allocation, offset, size, line);
    count_traffic(&allocation->sectors[offset / SECTOR_SIZE], 0);
    return allocation->data + offset;
}

const void *ptx_load_global(u64 address, u32 size, u32 line) {
    if (address - CONSTANT_START < WINDOW_SIZE) /* one of the module's tables */
        return ptx_load_generic(address, size, line);
    require_aligned(address, size, line);
    if (launch->log_loads) log_load(address, size, line);
    return read_global(address, size, line);
}

void ptx_store_global(u64 address, u32 size, u64 value, u32 line) {
    require_aligned(address, size, line);
    struct allocation *allocation = reach(address, size, 1, line);
    u64 offset = offset_of(address);
    struct sector *sector = &allocation->sectors[offset / SECTOR_SIZE];
    u32 bits = bits_of_bytes(offset, size);
    if (launch->check_single_stores) {
        if (sector->last_launch[1] != launch_number) sector->stored = 0;
        if (sector->stored & bits && memcmp(allocation->data + offset, &value, size))
            fail(RACE, line, "two values are stored at byte %lu, and either may win", offset);
        sector->stored |= bits;
    }
    sector->initialised |= bits;
    if (has_read_poison && ~value << (64 - 8 * size) == 0) /* a copy of what was never written */
        sector->initialised &= ~bits;
    count_traffic(sector, 1);
    put_value(allocation->data + offset, size, value);
}

void *global_atomic(u64 address, u32 size, u32 line) {
    struct allocation *allocation = reach(address, size, 1, line);
    require_initialised(allocation, offset_of(address), size, line);
    return allocation->data + offset_of(address);
}

/* ---- For Python, which checks the bounds of its own accesses ---- */

EXPORT void *ptx_allocate(u32 number, u64 size) {
    u8 *data = malloc(size);
    if (!data) return NULL;
    struct sector *sectors = calloc(size / SECTOR_SIZE + 1, sizeof *sectors);
    memset(data, POISON, size);
    allocations[number] = (struct allocation){.data = data, .sectors = sectors, .size = size};
    return data;
}

EXPORT void ptx_free(u32 number) {
    free(allocations[number].data);
    free(allocations[number].sectors);
    allocations[number] = (struct allocation){0};
}

EXPORT void ptx_protect(u32 number) { allocations[number].read_only = 1; }

/* Says whether all `size` bytes held a value. If `writes`, they do from now on. */
EXPORT int ptx_visit(u64 address, u64 size, int writes) {
    struct sector *sectors = allocations[address >> OFFSET_BITS].sectors;
    u32 missing = 0;
    for (u64 offset = offset_of(address), end = offset + size; offset < end;) {
        u64 room = SECTOR_SIZE - offset % SECTOR_SIZE;
        u32 count = end - offset < room ? end - offset : room, bits = bits_of_bytes(offset, count);
        missing |= bits & ~sectors[offset / SECTOR_SIZE].initialised;
        if (writes) sectors[offset / SECTOR_SIZE].initialised |= bits;
        offset += count;
    }
    return !missing;
}

/* The same for `count` matrices, each of `columns` runs of `size` bytes, `stride` bytes apart. */
EXPORT int ptx_visit_matrices(const u64 *addresses, u64 count, u64 columns, u64 stride, u64 size,
                              int writes) {
    int initialised = 1;
    for (u64 i = 0; i < count; i++)
        for (u64 column = 0; column < columns; column++)
            initialised &= ptx_visit(addresses[i] + column * stride, size, writes);
    return initialised;
}

/* After a copy, the target holds a value where the source did. */
EXPORT void ptx_copy_initialised(u64 target, u64 source, u64 size) {
    if (ptx_visit(source, size, 0)) {
        ptx_visit(target, size, 1);
        return;
    }
    struct sector *sectors = allocations[target >> OFFSET_BITS].sectors;
    for (u64 i = 0, offset = offset_of(target); i < size; i++, offset++) {
        sectors[offset / SECTOR_SIZE].initialised &= ~bits_of_bytes(offset, 1);
        if (ptx_visit(source + i, 1, 0)) ptx_visit(target + i, 1, 1);
    }
}
