/* The memory of states, which belongs to a session rather than to a context. */

void nncomp_release(struct block *block) {
    release(&(struct slot){block->memory, block->bytes, 0});
    *block = (struct block){0};
}

/* Room for so many bytes: what the block held, and then zeros. NULL leaves the block as it was.
 * It grows by half at least, and a large one is remapped, so appending costs only what is added. */
void *nncomp_reserve(struct block *block, int64_t bytes) {
    if (bytes < 0 || bytes > INT64_MAX / 2) return NULL;
    if (block->memory && bytes <= block->bytes) return block->memory;
    int64_t held = block->bytes, unit = ALIGNMENT;
    if (bytes < held + held / 2) bytes = held + held / 2;
    if (bytes + ALIGNMENT >= HUGE_PAGE) unit = HUGE_PAGE;
    bytes = (bytes / unit + 1) * unit;
    char *memory;
    if (held >= HUGE_PAGE) {
        if (bytes - held >= CHECKED_BYTES && bytes - held > nncomp_available_memory()) return NULL;
        if ((memory = mremap(block->memory, held, bytes, MREMAP_MAYMOVE)) == MAP_FAILED) return NULL;
    } else {
        if (!(memory = obtain(bytes < HUGE_PAGE ? from_heap : from_system, bytes))) return NULL;
        if (bytes < HUGE_PAGE) memset(memory + held, 0, bytes - held);
        if (held) memcpy(memory, block->memory, held);
        free(block->memory);
    }
    *block = (struct block){memory, bytes};
    return memory;
}

static void *reserve(context *self, struct block *block, int64_t bytes) {
    return (void)self, nncomp_reserve(block, bytes);
}
