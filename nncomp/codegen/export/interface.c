/* The functions of interface.h, over the calling convention in docs/artifact-format.md. */
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define DLPACK_DLPACK_H_
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
enum { DLPACK_CPU = 1, DLPACK_PINNED = 3 };

#include "interface.h"

typedef struct {
    int64_t size, callbacks[3], threads, code, step, check, values[4];
} context;
typedef int32_t entry_point(context *, const void *weights, const int64_t *inputs, int64_t *outputs);
enum { CHECK_FAILED = 1, OUT_OF_MEMORY = 2 };

context *nncomp_context_create(int64_t threads);
void nncomp_context_destroy(context *);
int32_t nncomp_call(context *, entry_point *, const void *weights, const int64_t *inputs, int64_t *outputs);
void nncomp_output_free(void *);
int64_t nncomp_available_threads(void);
uint64_t nncomp_cpu_word(int64_t leaf, int64_t subleaf, int64_t index);
extern const char nncomp_embedded[];

struct need { const char *feature; int64_t leaf, subleaf, index; uint64_t bits; };
struct variant {
    const char *target;
    entry_point *run;
    const void *weights;
    size_t weight_bytes;
    uint64_t sums[2];
    const struct need *needs;
    const char *const *checks;
};

#include "tables.h"

/* What one thread needs to run a model. */
struct caller {
    pthread_t thread;
    struct caller *next;
    context *context;
    int64_t records[TENSORS * (1 + NNCOMP_MAX_RANK) + 2];
    int64_t bytes[TENSORS];
    nncomp_tensor given[TENSORS], owned[TENSORS]; /* the second: what the last run allocated */
};

struct ${name}_model {
    const struct variant *variant;
    int64_t threads;
    struct caller *_Atomic callers; /* only ever added to, at the front */
    _Atomic uint64_t calls;
    uint64_t seed;
    int has_seed;
};

static _Thread_local char last_error[1024];

const char *${name}_last_error(void) { return last_error; }

__attribute__((format(printf, 2, 3))) static int fail(int tensor, const char *format, ...) {
    int length = tensor < 0 ? 0 : snprintf(last_error, sizeof last_error, "%s '%.200s' ",
                                           tensor < INPUTS ? "input" : "output", tensors[tensor].name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error + length, sizeof last_error - length, format, arguments);
    va_end(arguments);
    return CHECK_FAILED;
}

static int lack_memory(void) { return fail(-1, "not enough memory for these sizes"), OUT_OF_MEMORY; }

static int report(const ${name}_model *model, const context *record) {
    if (record->code == OUT_OF_MEMORY) return lack_memory();
    char *end = last_error;
    for (const char *c = model->variant->checks[record->check]; *c; c++) {
        if (end + 24 > last_error + sizeof last_error) break;
        if (*c >= 1 && *c <= 4) end += sprintf(end, "%" PRId64, record->values[*c - 1]);
        else *end++ = *c;
    }
    *end = 0;
    return CHECK_FAILED;
}

int ${name}_input_count(void) { return INPUTS; }
int ${name}_output_count(void) { return TENSORS - INPUTS; }

const nncomp_tensor_info *${name}_input(int index) {
    return index >= 0 && index < INPUTS ? tensors + index : NULL;
}

const nncomp_tensor_info *${name}_output(int index) {
    return index >= 0 && index < TENSORS - INPUTS ? tensors + INPUTS + index : NULL;
}

const char *${name}_target(const ${name}_model *model) { return model->variant->target; }

/* Whether Linux lets this process use a feature that the CPU has. Only AMX must be asked for. */
static int is_permitted(const char *feature) {
#ifdef __x86_64__
    extern int arch_prctl(int, unsigned long);
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return strncmp(feature, "amx-", 4) || !arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
#else
    return (void)feature, 1;
#endif
}

static int can_run(const struct variant *variant) {
    for (const struct need *need = variant->needs; need->feature; need++)
        if (~nncomp_cpu_word(need->leaf, need->subleaf, need->index) & need->bits)
            return !fail(-1, "%s needs the feature %s, which this CPU lacks", variant->target, need->feature);
    for (const struct need *need = variant->needs; need->feature; need++)
        if (!is_permitted(need->feature))
            return !fail(-1, "%s needs AMX, which Linux does not let this process use", variant->target);
    return 1;
}

static int has_sound_weights(const struct variant *variant) {
    static const struct variant *_Atomic checked;
    if (checked == variant) return 1;
    const uint32_t *words = variant->weights;
    uint64_t total = 0, running = 0;
    for (size_t i = 0; i < variant->weight_bytes / sizeof *words; i++) running += total += words[i];
    if (total != variant->sums[0] || running != variant->sums[1])
        return !fail(-1, "the library is corrupted: its weights fail their checksum; copy or export it again");
    return checked = variant, 1;
}

${name}_model *${name}_create(int threads) {
    if (threads < 0) return fail(-1, "threads must not be negative, got %d", threads), NULL;
    const struct variant *variant = variants;
    while (!can_run(variant))
        if (++variant == variants + sizeof variants / sizeof *variants) return NULL;
    if (!has_sound_weights(variant)) return NULL;
    int64_t most = nncomp_available_threads();
    ${name}_model *model = calloc(1, sizeof *model);
    if (!model) return fail(-1, "not enough memory for a model"), NULL;
    model->variant = variant, model->threads = threads && threads < most ? threads : most;
    return model;
}

void ${name}_destroy(${name}_model *model) {
    for (struct caller *each = model ? model->callers : NULL, *next; each; each = next) {
        for (int i = INPUTS; i < TENSORS; i++) nncomp_output_free(each->owned[i].data);
        nncomp_context_destroy(each->context);
        next = each->next, free(each);
    }
    free(model);
}

void ${name}_seed(${name}_model *model, uint64_t seed) {
    if (model) model->seed = seed, model->has_seed = 1, model->calls = 0;
}

/* This thread's. glibc gives the identity of a thread that has ended to a later one, which then
 * takes over its caller too. */
static struct caller *own_caller(${name}_model *model) {
    struct caller *caller = model->callers;
    while (caller && !pthread_equal(caller->thread, pthread_self())) caller = caller->next;
    if (caller || !(caller = calloc(1, sizeof *caller))) return caller;
    if (!(caller->context = nncomp_context_create(model->threads))) return free(caller), NULL;
    caller->thread = pthread_self(), caller->next = model->callers;
    while (!atomic_compare_exchange_weak(&model->callers, &caller->next, caller)) continue;
    return caller;
}

static int overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Checks what the generated code takes on trust: the address of one of the given tensors. */
static int check_memory(struct caller *caller, int i) {
    const nncomp_tensor *tensor = caller->given + i;
    int64_t element = tensors[i].bits / 8, *bytes = caller->bytes + i;
    *bytes = i >= INPUTS && !tensor->data ? 0 : element;
    for (int axis = 0; axis < tensors[i].rank && *bytes; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(*bytes, tensor->shape[axis], bytes))
            return fail(i, "has a size that is negative or too large");
    if (*bytes && (!tensor->data || (uintptr_t)tensor->data % element))
        return fail(i, "is NULL, or is not aligned to %" PRId64 " bytes", element);
    if (i >= INPUTS && tensor->data)
        for (int other = 0; other < TENSORS; other++) {
            if (other < i && overlap(tensor->data, *bytes, caller->given[other].data, caller->bytes[other]))
                return fail(i, "overlaps '%.200s' in memory", tensors[other].name);
            if (tensor->data == caller->owned[other].data)
                return fail(i, "is the model's own memory from the last run; set its data to NULL");
        }
    return 0;
}

/* Runs on `given`. What it allocates is then in `owned`. */
static int run_given(${name}_model *model, struct caller *caller) {
    int64_t *records[TENSORS], *end = caller->records;
    uint64_t random_state[2] = {model->seed, IS_RANDOM ? model->calls++ : 0};
    if (IS_RANDOM && !model->has_seed && getrandom(random_state, sizeof *random_state, 0) < 0)
        return fail(-1, "Linux gives no random seed; call ${name}_seed");
    for (int i = 0; i < TENSORS; i++) {
        if (check_memory(caller, i)) return CHECK_FAILED;
        if (IS_RANDOM && i == INPUTS) *end++ = (intptr_t)random_state, *end++ = 2;
        records[i] = end, end += 1 + tensors[i].rank;
        records[i][0] = (intptr_t)caller->given[i].data;
        memcpy(records[i] + 1, caller->given[i].shape, tensors[i].rank * sizeof(int64_t));
    }
    const struct variant *variant = model->variant;
    int status = nncomp_call(caller->context, variant->run, variant->weights, caller->records, records[INPUTS]);
    for (int i = INPUTS; i < TENSORS; i++) {
        void *allocated = caller->given[i].data ? NULL : (void *)(intptr_t)records[i][0];
        nncomp_output_free(status ? allocated : caller->owned[i].data);
        if (status) continue;
        caller->owned[i].data = allocated;
        memcpy(caller->owned[i].shape, records[i] + 1, tensors[i].rank * sizeof(int64_t));
    }
    return status ? report(model, caller->context) : 0;
}

int ${name}_run(${name}_model *model, const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    if (!model || (INPUTS > 0 && !inputs) || !outputs) return fail(-1, "an argument is NULL");
    struct caller *caller = own_caller(model);
    if (!caller) return lack_memory();
    for (int i = 0; i < TENSORS; i++) {
        caller->given[i] = i < INPUTS ? inputs[i] : outputs[i - INPUTS];
        for (int axis = 0; axis < tensors[i].rank; axis++)
            if (!caller->given[i].shape[axis] && tensors[i].shape[axis] > 0)
                caller->given[i].shape[axis] = tensors[i].shape[axis];
    }
    int status = run_given(model, caller);
    for (int i = INPUTS; i < TENSORS && !status; i++)
        outputs[i - INPUTS] = caller->owned[i].data ? caller->owned[i] : caller->given[i];
    return status;
}

static int take_dlpack(nncomp_tensor *tensor, const DLTensor *given, int i) {
    *tensor = (nncomp_tensor){0};
    if (i >= INPUTS && !given->data) return 0;
    if (given->device_type != DLPACK_CPU && given->device_type != DLPACK_PINNED)
        return fail(i, "is not in host memory");
    if (given->code != tensors[i].code || given->bits != tensors[i].bits || given->lanes != 1)
        return fail(i, "must be %s", tensors[i].dtype);
    if (given->ndim != tensors[i].rank || (given->ndim && !given->shape))
        return fail(i, "must have rank %d, got %d", tensors[i].rank, given->ndim);
    uint64_t stride = 1, strided = 0;
    for (int axis = given->ndim - 1; axis >= 0; stride *= given->shape[axis--]) {
        tensor->shape[axis] = given->shape[axis];
        strided |= given->strides && given->shape[axis] != 1 && (uint64_t)given->strides[axis] != stride;
    }
    tensor->data = given->data ? (char *)given->data + given->byte_offset : NULL;
    return strided && stride ? fail(i, "must be compact and row-major") : 0;
}

int ${name}_run_dlpack(${name}_model *model, const DLTensor *inputs, DLTensor *outputs) {
    if (!model || (INPUTS > 0 && !inputs) || !outputs) return fail(-1, "an argument is NULL");
    struct caller *caller = own_caller(model);
    if (!caller) return lack_memory();
    for (int i = 0; i < TENSORS; i++)
        if (take_dlpack(caller->given + i, i < INPUTS ? inputs + i : outputs + (i - INPUTS), i))
            return CHECK_FAILED;
    int status = run_given(model, caller);
    for (int i = INPUTS; i < TENSORS && !status; i++)
        if (caller->owned[i].data)
            outputs[i - INPUTS] = (DLTensor){caller->owned[i].data, DLPACK_CPU, 0, tensors[i].rank,
                                             tensors[i].code, tensors[i].bits, 1, caller->owned[i].shape};
    return status;
}
