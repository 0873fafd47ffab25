/* The thread pool.
 *
 * Each thread owns one contiguous share of a job and eats it from the front; a thread that runs
 * out steals from the back of the others'. The caller waits only for workers that came through
 * the gate, so one that is asleep or descheduled delays nothing. */

enum { GATE_OPEN = 1 << 30 };
static struct {
    _Alignas(128) atomic_int busy;
    int started;
    _Alignas(128) atomic_int gate; /* GATE_OPEN, plus the number of workers inside */
    atomic_int stopping;
    task_function *task;
    void *closure;
    int64_t count, unit, threads;
    struct worker {
        _Alignas(128) _Atomic uint64_t share; /* begin << 32 | end, in units */
        _Alignas(128) atomic_uint signal;
        atomic_int asleep;
        pthread_t thread;
    } workers[MAX_THREADS];
} pool;

static void work(int64_t self) {
    for (int64_t turn = 0; turn < pool.threads; turn++) {
        _Atomic uint64_t *share = &pool.workers[(self + turn) % pool.threads].share;
        for (uint64_t seen = atomic_load(share); seen >> 32 < (uint32_t)seen;) {
            uint64_t begin = seen >> 32, end = (uint32_t)seen, taken = (end - begin + 3) / 4;
            if (!atomic_compare_exchange_weak(share, &seen, turn ? seen - taken : seen + (taken << 32)))
                continue;
            int64_t first = (turn ? end - taken : begin) * pool.unit, last = first + taken * pool.unit;
            pool.task(pool.closure, first, last < pool.count ? last : pool.count, self);
            seen = atomic_load(share);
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
        if ((atomic_fetch_add(&pool.gate, 1) & GATE_OPEN) && self < pool.threads) work(self);
        atomic_fetch_sub(&pool.gate, 1);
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

static void wake(struct worker *worker) {
    atomic_fetch_add(&worker->signal, 1);
    if (atomic_load(&worker->asleep))
        syscall(SYS_futex, &worker->signal, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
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
    pool.task = task, pool.closure = closure, pool.count = count, pool.threads = threads;
    pool.unit = count / INT32_MAX + 1;
    uint64_t units = (count + pool.unit - 1) / pool.unit;
    for (int64_t i = 0; i < threads; i++)
        atomic_store_explicit(&pool.workers[i].share,
                              (units * i / threads) << 32 | (units * (i + 1) / threads),
                              memory_order_relaxed);
    atomic_fetch_or(&pool.gate, GATE_OPEN);
    for (int64_t i = 1; i < threads; i++) wake(pool.workers + i);
    work(0);
    atomic_fetch_and(&pool.gate, ~GATE_OPEN);
    for (unsigned spins = 1; atomic_load(&pool.gate); spins++) {
        relax();
        if (spins % 1024 == 0) sched_yield(); /* the worker may be waiting for this core */
    }
    atomic_store(&pool.busy, 0);
}

/* No worker may outlive its code. The pool stays busy, so a call that races with exit works alone. */
__attribute__((destructor)) static void stop_workers(void) {
    if (atomic_exchange(&pool.busy, 1)) return;
    atomic_store(&pool.stopping, 1);
    for (int i = 1; i <= pool.started; i++) wake(pool.workers + i);
    for (int i = 1; i <= pool.started; i++) pthread_join(pool.workers[i].thread, NULL);
}

static void forget_workers(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}
