/* What the parts of the support library share. They are joined, in the order that __init__.py
 * gives, into one source file. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <malloc.h>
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
struct block { void *memory; int64_t bytes; };
struct context {
    int64_t size;
    void (*parallel_for)(context *, task_function *, void *closure, int64_t count);
    void *(*allocate)(context *, int64_t slot, int64_t bytes);
    void (*trace)(context *, int64_t step);
    int64_t threads;
    int64_t code, step, check, values[4];
    void *(*reserve)(context *, struct block *, int64_t bytes);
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
