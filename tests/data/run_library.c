/* Runs any exported library whose name is "model", and prints its target and each call's seconds.
 * Usage: run_library THREADS CALLS SIZE... ; the sizes are those of every axis of every input.
 * It reads input0.bin and so on, and writes output0.bin and so on. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static void transfer(const char *kind, int number, const nncomp_tensor_info *info, nncomp_tensor *tensor) {
    size_t bytes = info->bits / 8, reading = *kind == 'i';
    for (int axis = 0; axis < info->rank; axis++) bytes *= tensor->shape[axis];
    char name[32];
    snprintf(name, sizeof name, "%s%d.bin", kind, number);
    FILE *file = fopen(name, reading ? "rb" : "wb");
    if (reading) tensor->data = malloc(bytes);
    if ((reading ? fread(tensor->data, 1, bytes, file) : fwrite(tensor->data, 1, bytes, file)) != bytes)
        exit(2);
    fclose(file);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int count, char **words) {
    model_model *model = count > 2 ? model_create(atoi(words[1])) : NULL;
    if (!model) return fputs(model_last_error(), stderr), 1;
    puts(model_target(model));
    nncomp_tensor inputs[model_input_count()], outputs[model_output_count()];
    for (int i = 0, word = 3; i < model_input_count(); i++) {
        for (int axis = 0; axis < model_input(i)->rank; axis++) inputs[i].shape[axis] = atol(words[word++]);
        transfer("input", i, model_input(i), inputs + i);
    }
    for (int call = 0; call < atoi(words[2]); call++) {
        for (int i = 0; i < model_output_count(); i++) outputs[i] = (nncomp_tensor){0};
        double start = seconds();
        if (model_run(model, inputs, outputs)) return fputs(model_last_error(), stderr), 1;
        printf("%g\n", seconds() - start);
    }
    for (int i = 0; i < model_output_count(); i++) transfer("output", i, model_output(i), outputs + i);
    for (int i = 0; i < model_input_count(); i++) free(inputs[i].data);
    model_destroy(model);
    return 0;
}
