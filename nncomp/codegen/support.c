/* The support library that every artifact carries: contexts, memory and the thread pool.
 * docs/artifact-format.md specifies its interface. A process loads one copy for each
 * SUPPORT_VERSION and never unloads it, so raise that number with any change that a model or the
 * runtime would rely on. An exported library links a copy in. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#define relax() __builtin_ia32_pause()
#else
#define relax() __asm__ volatile("isb")
#endif

enum { MAX_THREADS = 256, ALIGNMENT = 64, HUGE_PAGE = 2 << 20, STACK_BYTES = 4 << 20 };
/* Waking a thread costs tens of microseconds, so workers outwait the gaps between kernels. */
enum { SPIN_NANOSECONDS = 200000 };

typedef void task_function(void *closure, int64_t begin, int64_t end, int64_t worker);
typedef struct context context;
struct context {
    int64_t size;
    void (*parallel_for)(context *, task_function *, void *closure, int64_t count);
    void *(*allocate)(context *, int64_t slot, int64_t bytes);
    void (*trace)(context *, int64_t step);
    int64_t threads;
    int64_t code, step, check, values[4];
    /* The rest is private to this file. */
    int64_t *times, slot_count;
    struct slot { void *memory; int64_t bytes; } *slots;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* ---- The pool ----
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
        int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
        for (unsigned spins = 1; atomic_load(&worker->signal) == seen; spins++) {
            relax();
            if (spins % 64 == 0 && nanoseconds() > deadline) {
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

static void parallel_for(context *self, task_function *task, void *closure, int64_t count) {
    int64_t threads = self->threads < count ? self->threads : count;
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

/* ---- The machine ---- */

static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[4400];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    int count = file ? fscanf(file, "%ld %ld", first, second) : 0;
    if (file) fclose(file);
    return count;
}

static int64_t within_quota(int64_t cores, long quota, long period) {
    int64_t allowed = quota > 0 && period > 0 ? (quota + period - 1) / period : cores;
    return allowed < cores ? allowed : cores;
}

/* The cores in the affinity mask, or fewer if a cgroup of either version sets a quota. */
int64_t nncomp_available_threads(void) {
    cpu_set_t mask;
    int64_t cores = sched_getaffinity(0, sizeof mask, &mask) ? get_nprocs() : CPU_COUNT(&mask);
    char line[4096], folder[4096] = "";
    long quota, period, unused;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) sscanf(line, "0::%4095[^\n]", folder);
    if (groups) fclose(groups);
    for (char *end = folder + strlen(folder); end; end = strrchr(folder, '/')) {
        *end = 0;
        if (read_numbers(folder, "cpu.max", &quota, &period) == 2)
            cores = within_quota(cores, quota, period);
    }
    if (read_numbers("/cpu", "cpu.cfs_quota_us", &quota, &unused) == 1 &&
        read_numbers("/cpu", "cpu.cfs_period_us", &period, &unused) == 1)
        cores = within_quota(cores, quota, period);
    return cores < MAX_THREADS ? cores : MAX_THREADS;
}

/* On x86-64, one register of a CPUID leaf, or XCR0 for leaf -1. Elsewhere, getauxval(leaf). */
uint64_t nncomp_cpu_word(int64_t leaf, int64_t subleaf, int64_t index) {
#ifdef __x86_64__
    unsigned words[4] = {0};
    if (!__get_cpuid_count(leaf < 0 ? 1 : leaf, subleaf, words, words + 1, words + 2, words + 3))
        return 0;
    if (leaf >= 0) return words[index & 3];
    if (!(words[2] & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(words[0]), "=d"(words[3]) : "c"(0));
    return words[0];
#else
    (void)subleaf, (void)index;
    return getauxval(leaf);
#endif
}

/* ---- Memory and contexts ---- */

/* Linux may promise more than it has and kill the process later, so refuse that here. */
static int fits_in_memory(int64_t bytes) {
    struct sysinfo machine;
    return bytes >= 0 && (bytes < 1 << 28 || sysinfo(&machine) ||
                          (uint64_t)bytes / machine.mem_unit <= machine.totalram + machine.totalswap);
}

static void release(struct slot *slot) {
    if (slot->bytes >= HUGE_PAGE) munmap(slot->memory, slot->bytes);
    else free(slot->memory);
    *slot = (struct slot){0};
}

static void *allocate(context *self, int64_t index, int64_t bytes) {
    if (!fits_in_memory(bytes)) return NULL;
    bytes = (bytes / ALIGNMENT + 1) * ALIGNMENT;
    if (index < 0) return aligned_alloc(ALIGNMENT, bytes);
    if (index >= self->slot_count) {
        struct slot *slots = realloc(self->slots, (index + 1) * sizeof *slots);
        if (!slots) return NULL;
        for (self->slots = slots; self->slot_count <= index; self->slot_count++)
            slots[self->slot_count] = (struct slot){0};
    }
    struct slot *slot = &self->slots[index];
    if (slot->bytes >= bytes) return slot->memory;
    release(slot);
    void *memory;
    if (bytes < HUGE_PAGE) {
        if (!(memory = aligned_alloc(ALIGNMENT, bytes))) return NULL;
    } else {
        bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
        memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED) return NULL;
        madvise(memory, bytes, MADV_HUGEPAGE);
    }
    *slot = (struct slot){memory, bytes};
    return memory;
}

void nncomp_output_free(void *output) { free(output); }

context *nncomp_context_create(int64_t threads) {
    context *self = calloc(1, sizeof *self);
    if (self)
        *self = (context){.size = __builtin_offsetof(context, times), .parallel_for = parallel_for,
                          .allocate = allocate, .threads = threads < MAX_THREADS ? threads : MAX_THREADS};
    return self;
}

void nncomp_context_destroy(context *self) {
    if (!self) return;
    for (int64_t i = 0; i < self->slot_count; i++) release(&self->slots[i]);
    free(self->slots);
    free(self);
}

static void record_time(context *self, int64_t step) { self->times[step] = nanoseconds(); }

/* From now on write into times[i] when step i starts, and into times[steps] at the end. */
void nncomp_context_record_times(context *self, int64_t *times) {
    self->times = times;
    self->trace = times ? record_time : NULL;
}
