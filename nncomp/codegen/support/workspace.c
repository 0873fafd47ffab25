/* Workspace.
 *
 * A context keeps its slots between calls, since fresh pages are slow to touch. A large slot of
 * which no call has needed half for a while is given back, at the end of any context's call. */

enum { KEEP_NANOSECONDS = 2000000000, NEEDED_NOW = -1 };
enum { CHECKED_BYTES = 16 << 20 }; /* below this, reading the limits would show in a call's time */
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static context *contexts;
static _Atomic int64_t next_sweep;

static void release(struct slot *slot) {
    if (slot->bytes >= HUGE_PAGE) munmap(slot->memory, slot->bytes);
    else free(slot->memory);
    *slot = (struct slot){0};
}

static void release_spares(int64_t unused_since);

static void *from_heap(int64_t bytes) { return aligned_alloc(ALIGNMENT, bytes); }

static void *from_system(int64_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Linux may promise more than there is, and kill the process when it is used. So this refuses it.
 * A large part of what is left is touched at once, so that the next request counts it. */
static void *obtain(void *(*source)(int64_t), int64_t bytes) {
    int is_checked = bytes >= CHECKED_BYTES;
    if (is_checked) pthread_mutex_lock(&contexts_lock), release_spares(INT64_MAX);
    int64_t left = is_checked ? nncomp_available_memory() : INT64_MAX;
    char *memory = bytes <= left ? source(bytes) : NULL;
    int64_t page = getpagesize(), head = -(uintptr_t)memory % page;
    if (memory && bytes >= HUGE_PAGE) madvise(memory + head, bytes - head, MADV_HUGEPAGE);
    if (memory && bytes > left / 16)
        for (int64_t at = 0; at < bytes; at += page) ((volatile char *)memory)[at] = 0;
    if (is_checked) pthread_mutex_unlock(&contexts_lock);
    return memory;
}

/* malloc gives a large block back to Linux at once, which must then clear fresh pages for the next
 * call's output. So a few are kept for that, as long as workspace is. They need the lock. */
enum { SPARE_BYTES = 16 << 20, SPARES = 2 };
static struct slot spares[SPARES];

static void release_spares(int64_t unused_since) {
    for (struct slot *spare = spares; spare < spares + SPARES; spare++)
        if (spare->needed_at <= unused_since) free(spare->memory), *spare = (struct slot){0};
}

void nncomp_output_free(void *output) {
    int64_t bytes = malloc_usable_size(output);
    if (bytes >= SPARE_BYTES) {
        pthread_mutex_lock(&contexts_lock);
        for (struct slot *spare = spares; contexts && output && spare < spares + SPARES; spare++)
            if (!spare->memory) *spare = (struct slot){output, bytes, nanoseconds(CLOCK_MONOTONIC_COARSE)}, output = NULL;
        pthread_mutex_unlock(&contexts_lock);
    }
    free(output);
}

static void *new_output(int64_t bytes) {
    void *memory = NULL;
    if (bytes >= SPARE_BYTES) {
        pthread_mutex_lock(&contexts_lock);
        for (struct slot *spare = spares; !memory && spare < spares + SPARES; spare++)
            if (bytes <= spare->bytes && spare->bytes - bytes <= bytes / 8) memory = spare->memory, *spare = (struct slot){0};
        pthread_mutex_unlock(&contexts_lock);
    }
    return memory ? memory : obtain(from_heap, bytes);
}

static void *workspace(context *self, int64_t index, int64_t bytes) {
    if (index >= self->slot_count) {
        struct slot *slots = realloc(self->slots, (index + 1) * sizeof *slots);
        if (!slots) return NULL;
        for (self->slots = slots; self->slot_count <= index; self->slot_count++)
            slots[self->slot_count] = (struct slot){0};
    }
    struct slot *slot = &self->slots[index];
    if (slot->bytes >= bytes) {
        if (bytes > slot->bytes / 2) slot->needed_at = NEEDED_NOW;
        return slot->memory;
    }
    release(slot);
    if (bytes >= HUGE_PAGE) bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    void *memory = obtain(bytes < HUGE_PAGE ? from_heap : from_system, bytes);
    if (memory) *slot = (struct slot){memory, bytes, NEEDED_NOW};
    return memory;
}

static void enlist(context *self) {
    pthread_mutex_lock(&contexts_lock);
    if ((self->next = contexts)) contexts->link = &self->next;
    *(self->link = &contexts) = self;
    pthread_mutex_unlock(&contexts_lock);
}

static void delist(context *self) {
    pthread_mutex_lock(&contexts_lock);
    if ((*self->link = self->next)) self->next->link = self->link;
    release_spares(INT64_MAX);
    pthread_mutex_unlock(&contexts_lock);
}

static void release_unneeded(context *self, int64_t now) {
    for (struct slot *slot = self->slots; slot < self->slots + self->slot_count; slot++) {
        if (slot->needed_at == NEEDED_NOW) slot->needed_at = now;
        if (slot->bytes >= HUGE_PAGE && now - slot->needed_at > KEEP_NANOSECONDS) release(slot);
    }
}

/* Of the contexts that are in no call. */
static void sweep(int64_t now) {
    if (now < atomic_load(&next_sweep) || pthread_mutex_trylock(&contexts_lock)) return;
    atomic_store(&next_sweep, now + KEEP_NANOSECONDS / 8);
    release_spares(now - KEEP_NANOSECONDS);
    for (context *each = contexts; each; each = each->next)
        if (!pthread_mutex_trylock(&each->in_use)) {
            release_unneeded(each, now);
            pthread_mutex_unlock(&each->in_use);
        }
    pthread_mutex_unlock(&contexts_lock);
}

static void lock_contexts(void) { pthread_mutex_lock(&contexts_lock); }
static void unlock_contexts(void) { pthread_mutex_unlock(&contexts_lock); }

__attribute__((constructor)) static void fork_between_sweeps(void) {
    pthread_atfork(lock_contexts, unlock_contexts, unlock_contexts);
}
