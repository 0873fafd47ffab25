/* The thread pool.
 *
 * Each thread owns one contiguous share of a job and eats it from the front; a thread that runs
 * out steals from the back of the others'. The caller waits only for work that was taken, so a
 * worker that is asleep or descheduled delays nothing.
 *
 * A cache line can take 200 ns to cross between cores, so a share and its job lie in one. */

static struct {
    _Alignas(128) atomic_int busy;
    int started;
    unsigned jobs;
    _Alignas(128) atomic_int stopping;
    struct worker {
        _Alignas(128) _Atomic uint64_t share; /* begin << 32 | end, in units */
        _Atomic int64_t unfinished, threads;
        atomic_uint signal;
        /* These may be read only by a thread that holds unfinished units of the share. */
        task_function *task;
        void *closure;
        int64_t count, unit;
        _Alignas(128) atomic_int asleep;
        pthread_t thread;
    } workers[MAX_THREADS];
} pool;

static void work(int64_t self) {
    int64_t threads = atomic_load(&pool.workers[self].threads);
    for (int64_t turn = 0; turn < threads; turn++) {
        struct worker *owner = &pool.workers[(self + turn) % threads];
        for (uint64_t seen = atomic_load(&owner->share); seen >> 32 < (uint32_t)seen;) {
            uint64_t begin = seen >> 32, end = (uint32_t)seen, taken = (end - begin + 3) / 4;
            uint64_t rest = turn ? seen - taken : seen + (taken << 32);
            if (!atomic_compare_exchange_weak(&owner->share, &seen, rest)) continue;
            int64_t first = (turn ? end - taken : begin) * owner->unit;
            int64_t last = first + taken * owner->unit;
            /* A thief that has overslept may meet a later job, of fewer threads. */
            int64_t number = self % atomic_load(&owner->threads);
            owner->task(owner->closure, first, last < owner->count ? last : owner->count, number);
            atomic_fetch_sub(&owner->unfinished, taken);
            seen = atomic_load(&owner->share);
        }
    }
}

static void *worker_main(void *argument) {
    int64_t self = (intptr_t)argument;
    struct worker *worker = &pool.workers[self];
    for (unsigned seen = 0;;) {
        int64_t deadline = nanoseconds(CLOCK_MONOTONIC) + SPIN_NANOSECONDS;
        for (unsigned spins = 1; atomic_load(&worker->signal) == seen; spins++) {
            relax();
            if (spins % 64 == 0 && nanoseconds(CLOCK_MONOTONIC) > deadline) {
                atomic_store(&worker->asleep, 1);
                syscall(SYS_futex, &worker->signal, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
                atomic_store(&worker->asleep, 0);
            }
        }
        seen = atomic_load(&worker->signal);
        if (atomic_load(&pool.stopping)) break;
        work(self);
    }
    return NULL;
}

static void start_workers(int64_t wanted) {
    sigset_t all, before; /* signals belong to the host program's threads */
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (; pool.started < wanted; pool.started++) {
        pthread_t *thread = &pool.workers[pool.started + 1].thread;
        if (pthread_create(thread, &attributes, worker_main, (void *)(intptr_t)(pool.started + 1)))
            break;
        pthread_setname_np(*thread, "nncomp");
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Sets the workers below `threads` going. */
static void wake(int64_t threads) {
    pool.jobs++;
    for (int64_t i = 1; i < threads; i++)
        atomic_store_explicit(&pool.workers[i].signal, pool.jobs, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    for (int64_t i = 1; i < threads; i++)
        if (atomic_load(&pool.workers[i].asleep))
            syscall(SYS_futex, &pool.workers[i].signal, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void share_out(int64_t most_threads, task_function *task, void *closure, int64_t count) {
    int64_t threads = most_threads < count ? most_threads : count;
    /* While another call has the pool, this one works alone rather than wait. */
    if (threads < 2 || atomic_exchange(&pool.busy, 1)) {
        task(closure, 0, count, 0);
        return;
    }
    if (pool.started < threads - 1) start_workers(threads - 1);
    if (pool.started < threads - 1) threads = pool.started + 1;
    int64_t unit = count / INT32_MAX + 1, units = (count + unit - 1) / unit;
    for (int64_t i = 0; i < threads; i++) {
        struct worker *worker = &pool.workers[i];
        uint64_t begin = units * i / threads, end = units * (i + 1) / threads;
        worker->task = task, worker->closure = closure, worker->count = count, worker->unit = unit;
        atomic_store_explicit(&worker->threads, threads, memory_order_relaxed);
        atomic_store_explicit(&worker->unfinished, end - begin, memory_order_relaxed);
        atomic_store_explicit(&worker->share, begin << 32 | end, memory_order_release);
    }
    wake(threads);
    work(0);
    for (int64_t i = 0; i < threads; i++)
        for (unsigned spins = 1; atomic_load(&pool.workers[i].unfinished); spins++) {
            relax();
            if (spins % 1024 == 0) sched_yield(); /* the worker may be waiting for this core */
        }
    atomic_store(&pool.busy, 0);
}

/* No worker may outlive its code. The pool stays busy, so a call that races with exit works alone. */
__attribute__((destructor)) static void stop_workers(void) {
    if (atomic_exchange(&pool.busy, 1)) return;
    atomic_store(&pool.stopping, 1);
    wake(pool.started + 1);
    for (int i = 1; i <= pool.started; i++) pthread_join(pool.workers[i].thread, NULL);
}

static void forget_workers(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}
