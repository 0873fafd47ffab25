/* The model "${name}", compiled by nncomp.
 *
${tensors}
 *
 * Several threads may run one model at once. All models of a library share the weights.
 */
#ifndef NNCOMP_MODEL_${name}_H
#define NNCOMP_MODEL_${name}_H

#include <stddef.h>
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

#ifndef NNCOMP_TYPES_2
#define NNCOMP_TYPES_2
typedef struct {
    const char *name;
    int32_t input_count, output_count;
    const nncomp_tensor_info *inputs, *outputs;
} nncomp_function_info;
#endif

typedef struct ${name}_model ${name}_model;
typedef struct ${name}_session ${name}_session;

/* With 0 threads, it uses every core that the process may. The first one checks the weights. NULL
 * on failure. No thread may be using a model when it is destroyed. */
${name}_model *${name}_create(int threads);
void ${name}_destroy(${name}_model *model);

/* From now on, random ops draw the same numbers each time, run after run, as they do in Python with
 * this seed. Call it while no thread runs the model. */
void ${name}_seed(${name}_model *model, uint64_t seed);

int ${name}_function_count(void);
/* NULL if there is no such function. */
const nncomp_function_info *${name}_function(int index);

/* These are of the main function: the one named "main", or the only one. */
int ${name}_input_count(void);
int ${name}_output_count(void);
/* NULL if there is no such tensor. */
const nncomp_tensor_info *${name}_input(int index);
const nncomp_tensor_info *${name}_output(int index);

/* What was stored with the model under this name, or NULL. It lasts as long as the library. */
const char *${name}_metadata(const char *key);
const void *${name}_attachment(const char *name, size_t *size);

/* The variant that was chosen for this CPU, such as "cpu:x86-64-v3". */
const char *${name}_target(const ${name}_model *model);

/* Runs the main function, and gives 0 for success. There is one tensor for each input and each
 * output, in order, and no output may overlap another tensor.
 *
 * Where an output's `data` is NULL, the model allocates it and fills in the tensor. That memory
 * lasts until the end of that function's next successful run on this thread, so it may be that
 * run's input. Set `data` to NULL again before each run. */
int ${name}_run(${name}_model *model, const nncomp_tensor *inputs, nncomp_tensor *outputs);

/* The same for the function of this name. */
int ${name}_call(${name}_model *model, const char *function, const nncomp_tensor *inputs, nncomp_tensor *outputs);

/* As ${name}_run, for compact tensors in host memory, whose types are checked. Include dlpack.h first. */
#ifdef DLPACK_DLPACK_H_
int ${name}_run_dlpack(${name}_model *model, const DLTensor *inputs, DLTensor *outputs);
#endif

/* A session holds the states that a model keeps between calls. Sessions are independent, and any
 * thread may use one; its calls take turns. A call that fails leaves its states as they were.
 * Destroy a model's sessions before the model. NULL on failure. */
${name}_session *${name}_session_create(${name}_model *model);
${name}_session *${name}_session_copy(${name}_session *session);
void ${name}_session_destroy(${name}_session *session);
int ${name}_session_reset(${name}_session *session);

/* As ${name}_call; a NULL `function` is the main one. An output that it allocates lasts until
 * that function's next successful run in this session. */
int ${name}_session_run(${name}_session *session, const char *function, const nncomp_tensor *inputs, nncomp_tensor *outputs);

int ${name}_state_count(void);
const nncomp_tensor_info *${name}_state(int index);

/* Copy a state out or in. With a NULL `data`, getting one only fills in its shape. */
int ${name}_session_get_state(${name}_session *session, const char *name, nncomp_tensor *tensor);
int ${name}_session_set_state(${name}_session *session, const char *name, const nncomp_tensor *tensor);

/* Why this thread's last failed call failed. */
const char *${name}_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
