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
struct block { void *memory; int64_t bytes; };
void *nncomp_reserve(struct block *, int64_t bytes);
void nncomp_release(struct block *);
extern const char nncomp_embedded[];

struct state { struct block now, next; int64_t shape[NNCOMP_MAX_RANK]; };
struct state_info { nncomp_tensor_info info; int64_t start[NNCOMP_MAX_RANK]; int outer_axis; };
struct function { nncomp_function_info info; int is_random, has_states; }; /* its outputs follow its inputs */
struct entry { const char *name, *data; size_t size; };
struct need { const char *feature; int64_t leaf, subleaf, index; uint64_t bits; };
struct variant {
    const char *target;
    entry_point *const *run; /* for each function */
    const void *weights;
    size_t weight_bytes;
    uint64_t sums[2];
    const struct need *needs;
    const char *const *checks;
    const int64_t *initial; /* for each state, the offset of its first value in the weights, or -1 */
};

#include "tables.h"

/* For each function's tensors, what its last run allocated. */
typedef nncomp_tensor results[FUNCTIONS][TENSORS];

/* What one thread needs to run a model. */
struct caller {
    pthread_t thread;
    struct caller *next;
    context *context;
    int64_t records[TENSORS * (1 + NNCOMP_MAX_RANK) + 3];
    int64_t bytes[TENSORS];
    nncomp_tensor given[TENSORS];
    results owned;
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

#define fail(...) fail_at(NULL, NULL, __VA_ARGS__)
#define fail_tensor(i, ...) fail_at(kind_of(info, i), info->inputs + (i), __VA_ARGS__)

static const char *kind_of(const nncomp_function_info *info, int i) { return i < info->input_count ? "input" : "output"; }

__attribute__((format(printf, 3, 4))) static int fail_at(const char *kind, const nncomp_tensor_info *tensor, const char *format, ...) {
    int length = tensor ? snprintf(last_error, sizeof last_error, "%s '%.200s' ", kind, tensor->name) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error + length, sizeof last_error - length, format, arguments);
    va_end(arguments);
    return CHECK_FAILED;
}

static int lack_memory(void) { return fail("not enough memory for these sizes"), OUT_OF_MEMORY; }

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

int ${name}_function_count(void) { return FUNCTIONS; }

const nncomp_function_info *${name}_function(int index) {
    return index >= 0 && index < FUNCTIONS ? &functions[index].info : NULL;
}

int ${name}_input_count(void) { return HAS_MAIN ? functions->info.input_count : 0; }
int ${name}_output_count(void) { return HAS_MAIN ? functions->info.output_count : 0; }

const nncomp_tensor_info *${name}_input(int index) {
    return index >= 0 && index < ${name}_input_count() ? functions->info.inputs + index : NULL;
}

const nncomp_tensor_info *${name}_output(int index) {
    return index >= 0 && index < ${name}_output_count() ? functions->info.outputs + index : NULL;
}

static const char *look_up(const struct entry *entry, const char *name, size_t *size) {
    while (entry->name && (!name || strcmp(entry->name, name))) entry++;
    if (size) *size = entry->size;
    return entry->data;
}

const char *${name}_metadata(const char *key) { return look_up(metadata, key, NULL); }
const void *${name}_attachment(const char *name, size_t *size) { return look_up(attachments, name, size); }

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
            return !fail("%s needs the feature %s, which this CPU lacks", variant->target, need->feature);
    for (const struct need *need = variant->needs; need->feature; need++)
        if (!is_permitted(need->feature))
            return !fail("%s needs AMX, which Linux does not let this process use", variant->target);
    return 1;
}

static int has_sound_weights(const struct variant *variant) {
    static const struct variant *_Atomic checked;
    if (checked == variant) return 1;
    const uint32_t *words = variant->weights;
    uint64_t total = 0, running = 0;
    for (size_t i = 0; i < variant->weight_bytes / sizeof *words; i++) running += total += words[i];
    if (total != variant->sums[0] || running != variant->sums[1])
        return !fail("the library is corrupted: its weights fail their checksum; copy or export it again");
    return checked = variant, 1;
}

${name}_model *${name}_create(int threads) {
    if (threads < 0) return fail("threads must not be negative, got %d", threads), NULL;
    const struct variant *variant = variants;
    while (!can_run(variant))
        if (++variant == variants + sizeof variants / sizeof *variants) return NULL;
    if (!has_sound_weights(variant)) return NULL;
    int64_t most = nncomp_available_threads();
    ${name}_model *model = calloc(1, sizeof *model);
    if (!model) return fail("not enough memory for a model"), NULL;
    model->variant = variant, model->threads = threads && threads < most ? threads : most;
    return model;
}

static void free_results(results owned) {
    for (int function = 0; function < FUNCTIONS; function++)
        for (int i = 0; i < TENSORS; i++) nncomp_output_free(owned[function][i].data);
}

void ${name}_destroy(${name}_model *model) {
    for (struct caller *each = model ? model->callers : NULL, *next; each; each = next) {
        free_results(each->owned);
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

static void fill_fixed_sizes(nncomp_tensor *tensor, const nncomp_tensor_info *info) {
    for (int axis = 0; axis < info->rank; axis++)
        if (!tensor->shape[axis] && info->shape[axis] > 0) tensor->shape[axis] = info->shape[axis];
}

/* Checks what the generated code takes on trust, and gives the tensor's bytes. */
static int check_address(const char *kind, const nncomp_tensor_info *info, const nncomp_tensor *tensor, int64_t *bytes) {
    int64_t element = *bytes = info->bits / 8;
    for (int axis = 0; axis < info->rank; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(*bytes, tensor->shape[axis], bytes))
            return fail_at(kind, info, "has a size that is negative or too large");
    if (*bytes && (!tensor->data || (uintptr_t)tensor->data % element))
        return fail_at(kind, info, "is NULL, or is not aligned to %" PRId64 " bytes", element);
    return 0;
}

/* One call, while its tensors are in the caller's `given`. */
struct call {
    ${name}_model *model;
    struct caller *caller;
    const struct function *function;
    struct state *states;
    nncomp_tensor *owned;
    int inputs, tensors;
};

static int start_call(struct call *call, ${name}_model *model, const char *name, struct state *held, results *owned,
                      const void *inputs, const void *outputs) {
    const struct function *function = functions;
    if (!name && !HAS_MAIN) return fail("the model has several functions and no 'main'; name one");
    while (name && strcmp(name, function->info.name))
        if (++function == functions + FUNCTIONS) return fail("there is no function '%.200s'", name);
    const nncomp_function_info *info = &function->info;
    if (!model || (info->input_count && !inputs) || (info->output_count && !outputs)) return fail("an argument is NULL");
    if (function->has_states && !held) return fail("function '%.200s' keeps state between calls; use ${name}_session_run", info->name);
    struct caller *caller = own_caller(model);
    if (!caller) return lack_memory();
    *call = (struct call){model, caller, function, held, (owned ? *owned : caller->owned)[function - functions],
                          info->input_count, info->input_count + info->output_count};
    return 0;
}

static int check_memory(const struct call *call, int i) {
    const nncomp_function_info *info = &call->function->info;
    const nncomp_tensor *given = call->caller->given;
    int64_t *bytes = call->caller->bytes;
    if (i >= call->inputs && !given[i].data) return bytes[i] = 0;
    if (check_address(kind_of(info, i), info->inputs + i, given + i, bytes + i)) return CHECK_FAILED;
    for (int other = 0; other < call->tensors && i >= call->inputs; other++) {
        if (other < i && overlap(given[i].data, bytes[i], given[other].data, bytes[other]))
            return fail_tensor(i, "overlaps '%.200s' in memory", info->inputs[other].name);
        if (given[i].data == call->owned[other].data)
            return fail_tensor(i, "is the model's own memory from the last run; set its data to NULL");
    }
    return 0;
}

/* Runs on `given`. What it allocates is then in `owned`. */
static int run_given(const struct call *call) {
    ${name}_model *model = call->model;
    struct caller *caller = call->caller;
    const struct function *function = call->function;
    const nncomp_tensor_info *tensors = function->info.inputs;
    int64_t *records[TENSORS + 1], *end = caller->records;
    uint64_t random_state[2] = {model->seed, function->is_random ? model->calls++ : 0};
    if (function->is_random && !model->has_seed && getrandom(random_state, sizeof *random_state, 0) < 0)
        return fail("Linux gives no random seed; call ${name}_seed");
    for (int i = 0; i <= call->tensors; i++) {
        if (i == call->inputs && function->is_random) *end++ = (intptr_t)random_state, *end++ = 2;
        if (i == call->inputs && function->has_states) *end++ = (intptr_t)call->states;
        records[i] = end;
        if (i == call->tensors) break;
        if (check_memory(call, i)) return CHECK_FAILED;
        *end = (intptr_t)caller->given[i].data;
        memcpy(end + 1, caller->given[i].shape, tensors[i].rank * sizeof(int64_t));
        end += 1 + tensors[i].rank;
    }
    const struct variant *variant = model->variant;
    int status = nncomp_call(caller->context, variant->run[function - functions], variant->weights, caller->records, records[call->inputs]);
    for (int i = call->inputs; i < call->tensors; i++) {
        void *allocated = caller->given[i].data ? NULL : (void *)(intptr_t)records[i][0];
        nncomp_output_free(status ? allocated : call->owned[i].data);
        if (status) continue;
        call->owned[i].data = allocated;
        memcpy(call->owned[i].shape, records[i] + 1, tensors[i].rank * sizeof(int64_t));
    }
    return status ? report(model, caller->context) : 0;
}

static int run_tensors(${name}_model *model, const char *name, struct state *held, results *owned,
                       const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    struct call call = {0};
    int status = start_call(&call, model, name, held, owned, inputs, outputs);
    if (status) return status;
    nncomp_tensor *given = call.caller->given;
    for (int i = 0; i < call.tensors; i++) {
        given[i] = i < call.inputs ? inputs[i] : outputs[i - call.inputs];
        fill_fixed_sizes(given + i, call.function->info.inputs + i);
    }
    status = run_given(&call);
    for (int i = call.inputs; i < call.tensors && !status; i++)
        outputs[i - call.inputs] = call.owned[i].data ? call.owned[i] : given[i];
    return status;
}

int ${name}_call(${name}_model *model, const char *function, const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    return run_tensors(model, function, NULL, NULL, inputs, outputs);
}

int ${name}_run(${name}_model *model, const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    return run_tensors(model, NULL, NULL, NULL, inputs, outputs);
}

static int take_dlpack(const nncomp_function_info *info, nncomp_tensor *tensor, const DLTensor *given, int i) {
    const nncomp_tensor_info *wanted = info->inputs + i;
    *tensor = (nncomp_tensor){0};
    if (i >= info->input_count && !given->data) return 0;
    if (given->device_type != DLPACK_CPU && given->device_type != DLPACK_PINNED)
        return fail_tensor(i, "is not in host memory");
    if (given->code != wanted->code || given->bits != wanted->bits || given->lanes != 1)
        return fail_tensor(i, "must be %s", wanted->dtype);
    if (given->ndim != wanted->rank || (given->ndim && !given->shape))
        return fail_tensor(i, "must have rank %d, got %d", wanted->rank, given->ndim);
    uint64_t stride = 1, strided = 0;
    for (int axis = given->ndim - 1; axis >= 0; stride *= given->shape[axis--]) {
        tensor->shape[axis] = given->shape[axis];
        strided |= given->strides && given->shape[axis] != 1 && (uint64_t)given->strides[axis] != stride;
    }
    tensor->data = given->data ? (char *)given->data + given->byte_offset : NULL;
    return strided && stride ? fail_tensor(i, "must be compact and row-major") : 0;
}

int ${name}_run_dlpack(${name}_model *model, const DLTensor *inputs, DLTensor *outputs) {
    struct call call = {0};
    int status = start_call(&call, model, NULL, NULL, NULL, inputs, outputs);
    if (status) return status;
    const nncomp_tensor_info *tensors = call.function->info.inputs;
    for (int i = 0; i < call.tensors; i++)
        if (take_dlpack(&call.function->info, call.caller->given + i, i < call.inputs ? inputs + i : outputs + (i - call.inputs), i))
            return CHECK_FAILED;
    status = run_given(&call);
    for (int i = call.inputs; i < call.tensors && !status; i++)
        if (call.owned[i].data)
            outputs[i - call.inputs] = (DLTensor){call.owned[i].data, DLPACK_CPU, 0, tensors[i].rank,
                                                  tensors[i].code, tensors[i].bits, 1, call.owned[i].shape};
    return status;
}
