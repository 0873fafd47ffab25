/* The stack.
 *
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
