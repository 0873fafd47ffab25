/* A host written from docs/artifact-format.md alone, for one input and one output.
 * Usage: run_artifact FOLDER OUTPUT_RANK SIZE... ; FOLDER also holds input.bin. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *read_file(const char *name) {
    FILE *file = fopen(name, "rb");
    fseek(file, 0, SEEK_END);
    long size = ftell(file);
    void *data = aligned_alloc(64, size / 64 * 64 + 64);
    rewind(file);
    return fread(data, 1, size, file) == (size_t)size ? data : NULL;
}

int main(int count, char **arguments) {
    if (chdir(arguments[1])) return 10;
    void *support = dlopen("./support.so", RTLD_NOW), *model = dlopen("./model.so", RTLD_NOW);
    void *(*create)(int64_t) = dlsym(support, "nncomp_context_create");
    int32_t (*run)(void *, void *, int64_t *, int64_t *) = dlsym(model, "nncomp_run");
    int64_t input[19] = {(int64_t)read_file("input.bin")}, output[17] = {0}, elements = 1;
    for (int axis = 3; axis < count; axis++) input[axis - 2] = atol(arguments[axis]);
    uint64_t random_state[2] = {0}; /* only a random model reads its record */
    input[count - 2] = (int64_t)random_state, input[count - 1] = 2;
    int32_t status = run(create(2), read_file("weights.bin"), input, output);
    for (int axis = 1; axis <= atoi(arguments[2]); axis++) elements *= output[axis];
    if (!status) fwrite((void *)output[0], 4, elements, stdout);
    return status;
}
