/* The functions of interface.h, over the calling convention in docs/artifact-format.md. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
void nncomp_output_free(void *);
int64_t nncomp_available_threads(void);
uint64_t nncomp_cpu_word(int64_t leaf, int64_t subleaf, int64_t index);
extern const char nncomp_embedded[];

struct need { const char *feature; int64_t leaf, subleaf, index; uint64_t bits; };
struct variant {
    const char *target;
    entry_point *run;
    const void *weights;
    const struct need *needs;
    const char *const *checks;
};

#include "tables.h"

struct ${name}_model {
    const struct variant *variant;
    context *context;
    int64_t records[TENSORS * (1 + NNCOMP_MAX_RANK)];
    int64_t bytes[TENSORS];
    nncomp_tensor given[TENSORS], owned[TENSORS]; /* the second: what the last run allocated */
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

static int report(const ${name}_model *model) {
    const context *record = model->context;
    if (record->code == OUT_OF_MEMORY) return fail(-1, "not enough memory for these sizes"), OUT_OF_MEMORY;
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

static const struct variant *choose_variant(void) {
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) {
        const struct need *need = variants[i].needs;
        while (need->feature && !(~nncomp_cpu_word(need->leaf, need->subleaf, need->index) & need->bits))
            need++;
        if (!need->feature) return variants + i;
        fail(-1, "%s needs the feature %s, which this CPU lacks", variants[i].target, need->feature);
    }
    return NULL;
}

${name}_model *${name}_create(int threads) {
    if (threads < 0) return fail(-1, "threads must not be negative, got %d", threads), NULL;
    const struct variant *variant = choose_variant();
    if (!variant) return NULL;
    int64_t most = nncomp_available_threads();
    ${name}_model *model = calloc(1, sizeof *model);
    if (!model || !(model->context = nncomp_context_create(threads && threads < most ? threads : most)))
        return free(model), fail(-1, "not enough memory for a model"), NULL;
    model->variant = variant;
    return model;
}

void ${name}_destroy(${name}_model *model) {
    if (!model) return;
    for (int i = INPUTS; i < TENSORS; i++) nncomp_output_free(model->owned[i].data);
    nncomp_context_destroy(model->context);
    free(model);
}

static int overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

/* Checks what the generated code takes on trust: the address of one of the given tensors. */
static int check_memory(${name}_model *model, int i) {
    const nncomp_tensor *tensor = model->given + i;
    int64_t element = tensors[i].bits / 8, *bytes = model->bytes + i;
    *bytes = i >= INPUTS && !tensor->data ? 0 : element;
    for (int axis = 0; axis < tensors[i].rank && *bytes; axis++)
        if (tensor->shape[axis] < 0 || __builtin_mul_overflow(*bytes, tensor->shape[axis], bytes))
            return fail(i, "has a size that is negative or too large");
    if (*bytes && (!tensor->data || (uintptr_t)tensor->data % element))
        return fail(i, "is NULL, or is not aligned to %" PRId64 " bytes", element);
    if (i >= INPUTS && tensor->data)
        for (int other = 0; other < TENSORS; other++) {
            if (other < i && overlap(tensor->data, *bytes, model->given[other].data, model->bytes[other]))
                return fail(i, "overlaps '%.200s' in memory", tensors[other].name);
            if (tensor->data == model->owned[other].data)
                return fail(i, "is the model's own memory from the last run; set its data to NULL");
        }
    return 0;
}

/* Runs on `given`. What it allocates is then in `owned`. */
static int run_given(${name}_model *model) {
    int64_t *records[TENSORS + 1] = {model->records};
    for (int i = 0; i < TENSORS; i++) {
        if (check_memory(model, i)) return CHECK_FAILED;
        records[i][0] = (intptr_t)model->given[i].data;
        memcpy(records[i] + 1, model->given[i].shape, tensors[i].rank * sizeof(int64_t));
        records[i + 1] = records[i] + 1 + tensors[i].rank;
    }
    int status = model->variant->run(model->context, model->variant->weights, records[0], records[INPUTS]);
    for (int i = INPUTS; i < TENSORS; i++) {
        void *allocated = model->given[i].data ? NULL : (void *)(intptr_t)records[i][0];
        nncomp_output_free(status ? allocated : model->owned[i].data);
        if (status) continue;
        model->owned[i].data = allocated;
        memcpy(model->owned[i].shape, records[i] + 1, tensors[i].rank * sizeof(int64_t));
    }
    return status ? report(model) : 0;
}

int ${name}_run(${name}_model *model, const nncomp_tensor *inputs, nncomp_tensor *outputs) {
    if (!model || (INPUTS > 0 && !inputs) || !outputs) return fail(-1, "an argument is NULL");
    for (int i = 0; i < TENSORS; i++) {
        model->given[i] = i < INPUTS ? inputs[i] : outputs[i - INPUTS];
        for (int axis = 0; axis < tensors[i].rank; axis++)
            if (!model->given[i].shape[axis] && tensors[i].shape[axis] > 0)
                model->given[i].shape[axis] = tensors[i].shape[axis];
    }
    int status = run_given(model);
    for (int i = INPUTS; i < TENSORS && !status; i++)
        outputs[i - INPUTS] = model->owned[i].data ? model->owned[i] : model->given[i];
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
    for (int i = 0; i < TENSORS; i++)
        if (take_dlpack(model->given + i, i < INPUTS ? inputs + i : outputs + (i - INPUTS), i))
            return CHECK_FAILED;
    int status = run_given(model);
    for (int i = INPUTS; i < TENSORS && !status; i++)
        if (model->owned[i].data)
            outputs[i - INPUTS] = (DLTensor){model->owned[i].data, DLPACK_CPU, 0, tensors[i].rank,
                                             tensors[i].code, tensors[i].bits, 1, model->owned[i].shape};
    return status;
}
