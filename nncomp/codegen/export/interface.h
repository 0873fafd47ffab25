/* The model "${name}", compiled by nncomp.
 *
${tensors}
 *
 * Several threads may run one model at once. All models of a library share the weights.
 */
#ifndef NNCOMP_MODEL_${name}_H
#define NNCOMP_MODEL_${name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef NNCOMP_TYPES_1
#define NNCOMP_TYPES_1
enum { NNCOMP_MAX_RANK = 16 };

typedef struct {
    const char *name, *dtype;          /* UTF-8; the type is spelt as in "float32" */
    uint8_t code, bits;                /* the type, as DLPack numbers it */
    int32_t rank;
    int64_t shape[NNCOMP_MAX_RANK];    /* -1 where each run has its own size */
    const char *axes[NNCOMP_MAX_RANK]; /* the name or formula of such a size, and otherwise NULL */
} nncomp_tensor_info;

/* Row-major elements, aligned to their own size. A size that the model fixes may be left 0. */
typedef struct {
    void *data;
    int64_t shape[NNCOMP_MAX_RANK];
} nncomp_tensor;
#endif

typedef struct ${name}_model ${name}_model;

/* With 0 threads, it uses every core that the process may. The first one checks the weights. NULL
 * on failure. No thread may be using a model when it is destroyed. */
${name}_model *${name}_create(int threads);
void ${name}_destroy(${name}_model *model);

/* From now on, random ops draw the same numbers each time, run after run, as they do in Python with
 * this seed. Call it while no thread runs the model. */
void ${name}_seed(${name}_model *model, uint64_t seed);

int ${name}_input_count(void);
int ${name}_output_count(void);
/* NULL if there is no such tensor. */
const nncomp_tensor_info *${name}_input(int index);
const nncomp_tensor_info *${name}_output(int index);

/* The variant that was chosen for this CPU, such as "cpu:x86-64-v3". */
const char *${name}_target(const ${name}_model *model);

/* Gives 0 for success. There is one tensor for each input and each output, in order, and no output
 * may overlap another tensor.
 *
 * Where an output's `data` is NULL, the model allocates it and fills in the tensor. That memory
 * lasts until the end of the model's next successful run on the same thread, so it may be that
 * run's input. Set `data` to NULL again before each run. */
int ${name}_run(${name}_model *model, const nncomp_tensor *inputs, nncomp_tensor *outputs);

/* The same for compact tensors in host memory, whose types are checked. Include dlpack.h first. */
#ifdef DLPACK_DLPACK_H_
int ${name}_run_dlpack(${name}_model *model, const DLTensor *inputs, DLTensor *outputs);
#endif

/* Why this thread's last failed call failed. */
const char *${name}_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
