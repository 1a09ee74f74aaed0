/* Shared memory: its bounds, races between barriers, and asynchronous copies into it.
 *
 * Each cell remembers who last wrote it and who has read it since. An access races if no barrier
 * lies between it and a conflicting one, so the order in which threads happen to run hides nothing.
 * A store of the value that is already there conflicts with nothing.
 */

#include <stdlib.h>
#include <string.h>

#include "device.h"

#define MOST_SHARED 232448
#define SEVERAL_WARPS 0xffff

struct cell {
    u32 written_at, writers; /* lanes of one warp; none while an asynchronous copy is on its way */
    u32 read_at, readers;    /* the time is the earliest reader's */
    u16 writing_warp, reading_warp;
};

struct copy {
    u64 data[2];
    u32 target, size, group;
};

struct copy_queue {
    struct copy *copies;
    u32 count, capacity, open_group;
};

static u8 memory[MOST_SHARED] __attribute__((aligned(16)));
static struct cell cells[MOST_SHARED];
static u32 shared_size, cell_shift;
static struct copy_queue queues[MOST_THREADS];

void begin_shared_block(void) {
    shared_size = launch->kernel->static_shared_size + launch->dynamic_shared_size;
    cell_shift = __builtin_ctz(launch->kernel->narrowest_shared_access);
    memset(memory, POISON, shared_size);
}

void forget_shared_accesses(void) { memset(cells, 0, sizeof cells); }

static inline u32 checked_offset(u32 address, u32 size, const char *verb, u32 line) {
    u32 offset = address - SHARED_START;
    if ((u64)offset + size > shared_size)
        fail(BAD_ADDRESS, line, "a %s of %u bytes out of bounds, at byte %d of %u of shared memory",
             verb, size, (s32)offset, shared_size);
    require_aligned(offset, size, line);
    return offset;
}

#define EACH_CELL(cell, offset, size)                                                       \
    for (struct cell *cell = &cells[(offset) >> cell_shift], *end = cell + ((size) >> cell_shift); \
         cell < end; cell++)

/* Of the `lanes` that made an access at `time`, those that no barrier puts before this thread. */
static inline u32 unordered(u32 lanes, u32 warp, u32 time) {
    if (time < clocks.block_synced) return 0;
    if (warp != current->warp) return lanes;
    if (time < clocks.warp_synced[warp]) return 0;
    u32 others = lanes & ~(1u << current->lane);
    for (u32 rest = others; rest; rest &= rest - 1)
        if (time < clocks.lane_synced[current->number][__builtin_ctz(rest)]) others ^= rest & -rest;
    return others;
}

static void __attribute__((cold))
report_race(const char *access, const char *earlier, u32 lanes, u32 offset, u32 line) {
    if (launch->check_races)
        fail(RACE, line, "a %s of byte %u of shared memory, with no barrier since lane %u %s it",
             access, offset, __builtin_ctz(lanes), earlier);
}

static inline int is_initialised(struct cell *cell) { return cell->written_at >= clocks.block_began; }

static inline void require_landed(struct cell *cell, u32 offset, u32 line) {
    if (!cell->writers && launch->check_races)
        fail(RACE, line, "byte %u of shared memory is used before the wait for its cp.async", offset);
}

static inline void check_read(struct cell *cell, u32 offset, u32 line) {
    if (!is_initialised(cell)) {
        if (launch->check_shared_reads)
            fail(UNINITIALISED, line, "a read of uninitialised shared memory, at byte %u", offset);
        return;
    }
    require_landed(cell, offset, line);
    /* All writers stored the same value, so it is enough to come after one of them. */
    if (unordered(cell->writers, cell->writing_warp, cell->written_at) == cell->writers)
        report_race("read", "wrote", cell->writers, offset, line);
}

static inline void note_read(struct cell *cell) {
    u32 earlier = cell->read_at == clocks.now
                      ? cell->readers
                      : unordered(cell->readers, cell->reading_warp, cell->read_at);
    if (!earlier) {
        cell->read_at = clocks.now;
        cell->reading_warp = current->warp;
    } else if (cell->reading_warp != current->warp) {
        cell->reading_warp = SEVERAL_WARPS;
    }
    cell->readers = earlier | 1u << current->lane;
}

static inline void check_write(struct cell *cell, u32 offset, u32 line) {
    u32 lanes = unordered(cell->readers, cell->reading_warp, cell->read_at);
    if (lanes) report_race("write", "read", lanes, offset, line);
    if (!is_initialised(cell)) return;
    require_landed(cell, offset, line);
    lanes = unordered(cell->writers, cell->writing_warp, cell->written_at);
    if (lanes) report_race("write", "wrote", lanes, offset, line);
}

static inline void note_write(struct cell *cell, u32 writers) {
    cell->written_at = clocks.now;
    cell->writers = writers;
    cell->writing_warp = current->warp;
    cell->readers = 0;
}

/* A store that changes nothing still entitles its thread to read the value. */
static inline void note_repeated_write(struct cell *cell) {
    if (unordered(cell->writers, cell->writing_warp, cell->written_at) != cell->writers) return;
    if (cell->writing_warp != current->warp) cell->writers = 0;
    cell->writing_warp = current->warp;
    cell->writers |= 1u << current->lane;
}

const void *ptx_load_shared(u32 address, u32 size, u32 line) {
    u32 offset = checked_offset(address, size, "read", line);
    EACH_CELL(cell, offset, size) {
        check_read(cell, offset, line);
        note_read(cell);
    }
    return memory + offset;
}

static inline int holds(const u8 *place, u32 size, u64 value) {
    if (size == 8) return *(u64 *)place == value;
    if (size == 4) return *(u32 *)place == (u32)value;
    return size == 2 ? *(u16 *)place == (u16)value : *place == (u8)value;
}

void ptx_store_shared(u32 address, u32 size, u64 value, u32 line) {
    u32 offset = checked_offset(address, size, "write", line);
    int unchanged = holds(memory + offset, size, value);
    EACH_CELL(cell, offset, size) {
        if (unchanged && is_initialised(cell) && cell->writers) {
            note_repeated_write(cell);
        } else {
            check_write(cell, offset, line);
            note_write(cell, 1u << current->lane);
        }
    }
    put_value(memory + offset, size, value);
}

/* An atomic counts as a read: it may meet other atomics, but not a plain write. */
void *shared_atomic(u32 address, u32 size, u32 line) {
    return (void *)ptx_load_shared(address, size, line);
}

/* ---- cp.async: the source is read at once, and the data land only at the wait ---- */

void ptx_copy_async(u32 target, u64 source, u32 size, u32 source_size, u32 line) {
    u32 offset = checked_offset(target, size, "write", line);
    if (source_size > size) fail(BAD_ADDRESS, line, "cp.async reads more than it copies");
    struct copy copy = {{0, 0}, offset, size, queues[current->number].open_group};
    if (launch->log_loads) log_load(source, source_size, line);
    if (source_size) {
        require_aligned(source, size, line);
        memcpy(copy.data, read_global(source, source_size, line), source_size);
    }
    EACH_CELL(cell, offset, size) {
        check_write(cell, offset, line);
        note_write(cell, 0);
    }
    struct copy_queue *queue = &queues[current->number];
    if (queue->count == queue->capacity) {
        queue->capacity = 2 * queue->capacity + 16;
        queue->copies = realloc(queue->copies, queue->capacity * sizeof copy);
    }
    queue->copies[queue->count++] = copy;
}

void ptx_commit_copies(void) { queues[current->number].open_group++; }

void ptx_wait_for_copies(u32 groups_left_pending) {
    struct copy_queue *queue = &queues[current->number];
    u32 kept = 0;
    for (struct copy *copy = queue->copies; copy < queue->copies + queue->count; copy++) {
        if (queue->open_group - copy->group <= groups_left_pending) {
            queue->copies[kept++] = *copy;
            continue;
        }
        memcpy(memory + copy->target, copy->data, copy->size);
        EACH_CELL(cell, copy->target, copy->size) note_write(cell, 1u << current->lane);
    }
    queue->count = kept;
}

void drop_pending_copies(void) { queues[current->number].count = 0; }
