/* Accesses whose state space follows from the address, with local and constant memory. */

#include <string.h>

#include "device.h"

static int in_window(u64 address, u32 start) { return address - start < WINDOW_SIZE; }

static void *within(u8 *base, u32 limit, u64 offset, u32 size, const char *space, u32 line) {
    if (offset + size > limit)
        fail(BAD_ADDRESS, line, "an access out of bounds, at byte %lu of %u of %s memory", offset,
             limit, space);
    require_aligned(offset, size, line);
    return base + offset;
}

static void *local_place(u64 address, u32 size, u32 line) {
    u32 limit = launch->kernel->local_size;
    return within(current->local, limit, address - LOCAL_START, size, "local", line);
}

const void *ptx_load_generic(u64 address, u32 size, u32 line) {
    const struct kernel *kernel = launch->kernel;
    if (in_window(address, SHARED_START)) return ptx_load_shared(address, size, line);
    if (in_window(address, LOCAL_START)) return local_place(address, size, line);
    if (in_window(address, CONSTANT_START))
        return within(kernel->constants, kernel->constant_size, address - CONSTANT_START, size,
                      "constant", line);
    return ptx_load_global(address, size, line);
}

void ptx_store_generic(u64 address, u32 size, u64 value, u32 line) {
    if (in_window(address, SHARED_START))
        ptx_store_shared(address, size, value, line);
    else if (in_window(address, LOCAL_START))
        put_value(local_place(address, size, line), size, value);
    else
        ptx_store_global(address, size, value, line);
}

/* Threads take turns only at barriers, so the kernel's update of these bytes is indivisible. */
void *ptx_atomic(u64 address, u32 size, u32 line) {
    require_aligned(address, size, line);
    if (in_window(address, SHARED_START)) return shared_atomic(address, size, line);
    return global_atomic(address, size, line);
}

void ptx_require_aligned(u64 address, u32 size, u32 line) { require_aligned(address, size, line); }

/* Passes an argument or a result of a call. */
void ptx_copy_local(u32 target, u32 source, u32 size) {
    memcpy(current->local + (target - LOCAL_START), current->local + (source - LOCAL_START), size);
}
