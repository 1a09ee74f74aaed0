/* Shared memory: its bounds, races between barriers, and asynchronous copies into it.
 *
 * Each cell remembers who last wrote it and who has read it since. An access races if no barrier
 * lies between it and a conflicting one, so the order in which threads happen to run hides nothing.
 * A store of the value that is already there conflicts with nothing.
 *
 * A cell covers a word of 8 bytes, until an access of another size splits it into bytes.
 */

#include <stdlib.h>
#include <string.h>

#include "device.h"

#define MOST_SHARED 232448
#define WORD_SIZE 8
#define SEVERAL_WARPS 0xffff

struct cell {
    u32 written_at, writers; /* lanes of one warp; none while an asynchronous copy is on its way */
    u32 read_at, readers;    /* the time is the earliest reader's */
    u16 writing_warp, reading_warp;
    u32 is_split;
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
static struct cell word_cells[MOST_SHARED / WORD_SIZE], byte_cells[MOST_SHARED];
static u32 shared_size, is_tracked;
static struct copy_queue queues[MOST_THREADS];

void begin_shared_block(void) {
    shared_size = launch->kernel->static_shared_size + launch->dynamic_shared_size;
    is_tracked = launch->check_races || launch->check_shared_reads;
    memset(memory, POISON, shared_size);
}

void forget_shared_accesses(void) { memset(word_cells, 0, sizeof word_cells); }

static inline u32 checked_offset(u32 address, u32 size, const char *verb, u32 line) {
    u32 offset = address - SHARED_START;
    if ((u64)offset + size > shared_size)
        fail(BAD_ADDRESS, line, "a %s of %u bytes out of bounds, at byte %d of %u of shared memory",
             verb, size, (s32)offset, shared_size);
    require_aligned(offset, size, line);
    return offset;
}

typedef void cell_visitor(struct cell *cell, u32 offset, u32 line);

static void __attribute__((noinline))
visit_pieces(cell_visitor *visit, u32 offset, u32 size, u32 line) {
    for (u32 byte = offset; byte < offset + size; byte++) {
        struct cell *word = &word_cells[byte / WORD_SIZE];
        if (!word->is_split) {
            struct cell *bytes = &byte_cells[byte - byte % WORD_SIZE];
            for (u32 i = 0; i < WORD_SIZE; i++) bytes[i] = *word;
            word->is_split = 1;
        }
        visit(&byte_cells[byte], byte, line);
    }
}

/* Calls `visit` on each cell of an aligned access. */
static inline __attribute__((always_inline)) void
visit_cells(cell_visitor *visit, u32 offset, u32 size, u32 line) {
    if (!is_tracked) return;
    struct cell *word = &word_cells[offset / WORD_SIZE];
    if (size == WORD_SIZE && !word->is_split) visit(word, offset, line);
    else visit_pieces(visit, offset, size, line);
}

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

static inline int is_initialised(struct cell *cell) {
    return cell->written_at >= clocks.block_began;
}

static inline void require_landed(struct cell *cell, u32 offset, u32 line) {
    if (!cell->writers && launch->check_races)
        fail(RACE, line, "byte %u of shared memory is used before its cp.async is awaited", offset);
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

static inline void on_read(struct cell *cell, u32 offset, u32 line) {
    check_read(cell, offset, line);
    note_read(cell);
}

static inline void on_write(struct cell *cell, u32 offset, u32 line) {
    check_write(cell, offset, line);
    note_write(cell, 1u << current->lane);
}

/* A store that changes nothing still entitles its thread to read the value. */
static inline void on_same_value(struct cell *cell, u32 offset, u32 line) {
    if (!is_initialised(cell) || !cell->writers) {
        on_write(cell, offset, line);
    } else if (unordered(cell->writers, cell->writing_warp, cell->written_at) == cell->writers) {
        if (cell->writing_warp != current->warp) cell->writers = 0;
        cell->writing_warp = current->warp;
        cell->writers |= 1u << current->lane;
    }
}

static inline void on_copy_issued(struct cell *cell, u32 offset, u32 line) {
    check_write(cell, offset, line);
    note_write(cell, 0);
}

static inline void on_copy_landed(struct cell *cell, u32 offset, u32 line) {
    note_write(cell, 1u << current->lane);
}

/* After a write of a whole word, the cells of its bytes are alike. */
static inline void join_cells(u32 offset, u32 size) {
    if (size != WORD_SIZE || !word_cells[offset / WORD_SIZE].is_split || !is_tracked) return;
    word_cells[offset / WORD_SIZE] = byte_cells[offset];
}

const void *ptx_load_shared(u32 address, u32 size, u32 line) {
    u32 offset = checked_offset(address, size, "read", line);
    visit_cells(on_read, offset, size, line);
    return memory + offset;
}

static inline int holds(const u8 *place, u32 size, u64 value) {
    if (size == 8) return *(u64 *)place == value;
    if (size == 4) return *(u32 *)place == (u32)value;
    return size == 2 ? *(u16 *)place == (u16)value : *place == (u8)value;
}

void ptx_store_shared(u32 address, u32 size, u64 value, u32 line) {
    u32 offset = checked_offset(address, size, "write", line);
    if (holds(memory + offset, size, value)) {
        visit_cells(on_same_value, offset, size, line);
        return;
    }
    visit_cells(on_write, offset, size, line);
    join_cells(offset, size);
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
    visit_cells(on_copy_issued, offset, size, line);
    join_cells(offset, size);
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
        visit_cells(on_copy_landed, copy->target, copy->size, 0);
    }
    queue->count = kept;
}

void drop_pending_copies(void) { queues[current->number].count = 0; }
