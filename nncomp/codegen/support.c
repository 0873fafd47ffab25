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
#include <ucontext.h>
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
typedef int32_t entry_point(context *, const void *weights, const int64_t *inputs, int64_t *outputs);
enum { OUT_OF_MEMORY = 2, STOPPED = 3 };
struct context {
    int64_t size;
    void (*parallel_for)(context *, task_function *, void *closure, int64_t count);
    void *(*allocate)(context *, int64_t slot, int64_t bytes);
    void (*trace)(context *, int64_t step);
    int64_t threads;
    int64_t code, step, check, values[4];
    /* The rest is private to this file. */
    int64_t *times, slot_count;
    struct slot { void *memory; int64_t bytes, needed_at; } *slots;
    int (*should_stop)(void);
    int64_t next_poll, is_stopped;
    char *stack;
    pthread_mutex_t in_use;
    context *next, **link; /* among those whose workspace `sweep` looks after */
};

static int64_t nanoseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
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

/* ---- The machine ---- */

/* A limit that a cgroup may set, as a number or as a ratio. Version 2 has no `controller`. */
struct limit { const char *controller, *file, *divisor_file; };

/* How many numbers the file starts with, or -1 if there is no such file. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0) return -1;
    FILE *file = fopen(path, "re");
    int count = file ? fscanf(file, "%ld %ld", first, second) : -1;
    if (file) fclose(file);
    return free(path), count;
}

/* Lowers `least` to the limits of a group and of those above it. Gives whether any but the root of
 * the mount has the file. */
static int read_upwards(struct limit limit, const char *group, int64_t *least) {
    char *folder;
    if (asprintf(&folder, "/sys/fs/cgroup/%s%s", limit.controller, group) < 0) return 0;
    char *root_end = folder + strlen(folder) - strlen(group);
    int exists = 0;
    for (char *end = root_end + strlen(group); end; end = strrchr(root_end, '/')) {
        long number, divisor = 1, unused;
        *end = 0;
        int count = read_numbers(folder, limit.file, &number, &divisor);
        exists |= count >= 0 && end > root_end;
        if (count < 1 || number < 0) continue; /* "max" or -1: no limit */
        if (limit.divisor_file && read_numbers(folder, limit.divisor_file, &divisor, &unused) < 1) continue;
        if (divisor > 0 && (number = number / divisor + (number % divisor > 0)) < *least) *least = number;
    }
    return free(folder), exists;
}

static int has_controller(char *list, const char *wanted) {
    for (char *name; (name = strsep(&list, ","));)
        if (!strcmp(name, wanted)) return 1;
    return 0;
}

/* `most`, or less if this process's group or one above it says so. */
static int64_t within(int64_t most, struct limit limit) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char *line = NULL;
    read_upwards(limit, "", &most);
    for (size_t size = 0; groups && getline(&line, &size, groups) > 0;) {
        char *group = line, *controllers = (strsep(&group, ":"), strsep(&group, ":"));
        if (!group || !has_controller(controllers, limit.controller)) continue;
        group[strcspn(group, "\n")] = 0;
        /* A container may have only its own branch mounted, so leading names are dropped in turn. */
        while (group && *group && !read_upwards(limit, group, &most)) group = strchr(group + 1, '/');
    }
    if (groups) fclose(groups);
    return free(line), most;
}

/* The cores in the affinity mask, or fewer if a cgroup of either version sets a quota. */
int64_t nncomp_available_threads(void) {
    cpu_set_t mask;
    int64_t cores = sched_getaffinity(0, sizeof mask, &mask) ? get_nprocs() : CPU_COUNT(&mask);
    cores = within(cores, (struct limit){"", "cpu.max", NULL});
    cores = within(cores, (struct limit){"cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"});
    return cores < 1 ? 1 : cores < MAX_THREADS ? cores : MAX_THREADS;
}

/* What the machine and the cgroup allow, less what the process holds apart from files. */
int64_t nncomp_available_memory(void) {
    struct sysinfo machine;
    if (sysinfo(&machine)) return INT64_MAX;
    int64_t room = machine.totalram * machine.mem_unit, swap = machine.totalswap * machine.mem_unit;
    room = within(room, (struct limit){"", "memory.max", NULL});
    room = within(room, (struct limit){"memory", "memory.limit_in_bytes", NULL});
    if (swap) {
        room += within(swap, (struct limit){"", "memory.swap.max", NULL});
        room = within(room, (struct limit){"memory", "memory.memsw.limit_in_bytes", NULL});
    }
    long resident = 0, of_files = 0;
    FILE *pages = fopen("/proc/self/statm", "re");
    if (pages && fscanf(pages, "%*s %ld %ld", &resident, &of_files) == 2)
        room -= (resident - of_files) * sysconf(_SC_PAGESIZE);
    if (pages) fclose(pages);
    return room;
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

/* ---- Workspace ----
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

static void *from_heap(int64_t bytes) { return aligned_alloc(ALIGNMENT, bytes); }

static void *from_system(int64_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

/* Linux may promise more than there is, and kill the process when it is used. So this refuses it.
 * A large part of what is left is touched at once, so that the next request counts it. */
static void *obtain(void *(*source)(int64_t), int64_t bytes) {
    int is_checked = bytes >= CHECKED_BYTES;
    if (is_checked) pthread_mutex_lock(&contexts_lock);
    int64_t left = is_checked ? nncomp_available_memory() : INT64_MAX;
    char *memory = bytes <= left ? source(bytes) : NULL;
    int64_t page = getpagesize(), head = -(uintptr_t)memory % page;
    if (memory && bytes >= HUGE_PAGE) madvise(memory + head, bytes - head, MADV_HUGEPAGE);
    if (memory && bytes > left / 16)
        for (int64_t at = 0; at < bytes; at += page) ((volatile char *)memory)[at] = 0;
    if (is_checked) pthread_mutex_unlock(&contexts_lock);
    return memory;
}

void nncomp_output_free(void *output) { free(output); }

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

/* ---- The stack ----
 * Kernels keep their tiles on the stack, and the calling thread works too. If it may be short of
 * room, the call moves to a stack that the context owns. */

enum { NEEDED_STACK_BYTES = 2 << 20, GUARD_BYTES = 1 << 20 };
struct call { context *self; entry_point *entry; const void *weights; const int64_t *inputs; int64_t *outputs; int32_t status; };

/* A coroutine's stack is not its thread's, and has an unknown size. */
static int stack_has_room(void) {
    static _Thread_local struct { void *bottom; size_t bytes; int is_known; } own;
    pthread_attr_t attributes;
    if (!own.is_known && !pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, &own.bottom, &own.bytes);
        pthread_attr_destroy(&attributes);
    }
    own.is_known = 1;
    size_t room = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)own.bottom;
    return NEEDED_STACK_BYTES <= room && room <= own.bytes;
}

static void enter(struct call *call) {
    call->status = call->entry(call->self, call->weights, call->inputs, call->outputs);
}

/* glibc's makecontext passes whole pointers. */
static void enter_on_own_stack(struct call *call) {
    context *self = call->self;
    if (!self->stack) {
        char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
        if (memory != MAP_FAILED && mprotect(memory + GUARD_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE))
            munmap(memory, GUARD_BYTES + STACK_BYTES), memory = MAP_FAILED;
        if (memory == MAP_FAILED) {
            self->values[0] = STACK_BYTES, self->code = call->status = OUT_OF_MEMORY;
            return;
        }
        self->stack = memory;
    }
    ucontext_t caller, callee;
    getcontext(&callee);
    callee.uc_stack = (stack_t){.ss_sp = self->stack + GUARD_BYTES, .ss_size = STACK_BYTES};
    callee.uc_link = &caller;
    makecontext(&callee, (void (*)(void))enter, 1, call);
    swapcontext(&caller, &callee);
}

/* ---- Contexts ---- */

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
    return slot < 0 ? obtain(from_heap, bytes) : workspace(self, slot, bytes);
}

context *nncomp_context_create(int64_t threads) {
    context *self = calloc(1, sizeof *self);
    if (self)
        *self = (context){.size = __builtin_offsetof(context, times), .parallel_for = parallel_for,
                          .allocate = allocate, .threads = threads < MAX_THREADS ? threads : MAX_THREADS,
                          .in_use = PTHREAD_MUTEX_INITIALIZER};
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
