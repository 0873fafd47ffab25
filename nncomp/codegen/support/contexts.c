/* Contexts, and a call on one. */

enum { POLL_NANOSECONDS = 100000000 };

/* Generated code returns after any step that leaves a `code`. It comes here for each parallel
 * kernel, and for its arena in each iteration of a loop, whose body clears the code first. */
static void poll_host(context *self) {
    if (self->should_stop && !self->is_stopped && nanoseconds(CLOCK_MONOTONIC_COARSE) >= self->next_poll) {
        self->is_stopped = syscall(SYS_gettid) == getpid() && self->should_stop();
        self->next_poll = nanoseconds(CLOCK_MONOTONIC_COARSE) + POLL_NANOSECONDS;
    }
    if (self->is_stopped) self->code = STOPPED;
}

static void parallel_for(context *self, task_function *task, void *closure, int64_t count) {
    share_out(self->threads, task, closure, count);
    poll_host(self);
}

static void *allocate(context *self, int64_t slot, int64_t bytes) {
    poll_host(self);
    if (bytes < 0 || bytes > INT64_MAX / 2) return NULL;
    bytes = (bytes / ALIGNMENT + 1) * ALIGNMENT;
    return slot < 0 ? new_output(bytes) : workspace(self, slot, bytes);
}

context *nncomp_context_create(int64_t threads) {
    context *self = calloc(1, sizeof *self);
    if (self)
        *self = (context){.size = __builtin_offsetof(context, times), .parallel_for = parallel_for,
                          .allocate = allocate, .threads = threads < MAX_THREADS ? threads : MAX_THREADS,
                          .reserve = reserve, .in_use = PTHREAD_MUTEX_INITIALIZER};
    return self;
}

void nncomp_context_destroy(context *self) {
    if (!self) return;
    if (self->link) delist(self);
    if (self->stack) munmap(self->stack, GUARD_BYTES + STACK_BYTES);
    for (int64_t i = 0; i < self->slot_count; i++) release(&self->slots[i]);
    free(self->slots);
    free(self);
}

int32_t nncomp_call(context *self, entry_point *entry, const void *weights, const int64_t *inputs, int64_t *outputs) {
    struct call call = {self, entry, weights, inputs, outputs, 0};
    if (!self->link) enlist(self);
    pthread_mutex_lock(&self->in_use);
    self->next_poll = nanoseconds(CLOCK_MONOTONIC_COARSE) + POLL_NANOSECONDS, self->is_stopped = 0;
    if (stack_has_room()) enter(&call);
    else enter_on_own_stack(&call);
    if (self->is_stopped) self->code = call.status = STOPPED;
    int64_t now = nanoseconds(CLOCK_MONOTONIC_COARSE);
    release_unneeded(self, now);
    pthread_mutex_unlock(&self->in_use);
    sweep(now);
    return call.status;
}

/* From now on, a long call on the process's main thread asks this, between steps, whether to stop. */
void nncomp_context_poll(context *self, int (*should_stop)(void)) { self->should_stop = should_stop; }

static void record_time(context *self, int64_t step) { self->times[step] = nanoseconds(CLOCK_MONOTONIC); }

/* From now on write into times[i] when step i starts, and into times[steps] at the end. */
void nncomp_context_record_times(context *self, int64_t *times) {
    self->times = times;
    self->trace = times ? record_time : NULL;
}
