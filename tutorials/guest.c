/* A wasi-nn guest that classifies one float32 tensor.
 *
 *   guest.wasm INPUT 1x3x64x64 OUTPUT RUNS name NAME
 *   guest.wasm INPUT 1x3x64x64 OUTPUT RUNS onnx MODEL.onnx
 *   guest.wasm INPUT 1x3x64x64 OUTPUT RUNS openvino MODEL.xml MODEL.bin
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct bytes { void *data; uint32_t length; };
struct tensor { uint32_t *sizes, rank; uint8_t type; struct bytes elements; };
enum { OPENVINO = 0, ONNX = 1, CPU = 0, FLOAT32 = 1, MOST_AXES = 8, MOST_CLASSES = 1 << 16 };

#define IMPORT(name) __attribute__((import_module("wasi_ephemeral_nn"), import_name(#name))) int name
IMPORT(load)(struct bytes *builders, uint32_t count, int encoding, int target, uint32_t *graph);
IMPORT(load_by_name)(const char *name, uint32_t length, uint32_t *graph);
IMPORT(init_execution_context)(uint32_t graph, uint32_t *context);
IMPORT(set_input)(uint32_t context, uint32_t index, struct tensor *tensor);
IMPORT(compute)(uint32_t context);
IMPORT(get_output)(uint32_t context, uint32_t index, void *buffer, uint32_t room, uint32_t *written);

static void check(int error) {
    if (error) fprintf(stderr, "wasi-nn gave errno %d\n", error), exit(error);
}

static FILE *open_file(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file) perror(path), exit(64);
    return file;
}

static struct bytes read_file(const char *path) {
    FILE *file = open_file(path, "rb");
    fseek(file, 0, SEEK_END);
    long length = ftell(file);
    void *data = malloc(length);
    rewind(file);
    length = fread(data, 1, length, file);
    fclose(file);
    return (struct bytes){data, length};
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int count, char **words) {
    if (count < 7 || count > 8) return fputs("see the top of guest.c for the arguments\n", stderr), 64;
    uint32_t graph, context, written = 0, sizes[MOST_AXES];
    if (!strcmp(words[5], "name")) {
        check(load_by_name(words[6], strlen(words[6]), &graph));
    } else {
        struct bytes builders[2];
        for (int i = 6; i < count; i++) builders[i - 6] = read_file(words[i]);
        check(load(builders, count - 6, strcmp(words[5], "onnx") ? OPENVINO : ONNX, CPU, &graph));
    }
    check(init_execution_context(graph, &context));

    struct tensor input = {sizes, 0, FLOAT32, read_file(words[1])};
    for (char *size = strtok(words[2], "x"); size && input.rank < MOST_AXES; size = strtok(NULL, "x"))
        sizes[input.rank++] = atoi(size);
    static float scores[MOST_CLASSES];
    for (int run = atoi(words[4]); run > 0; run--) {
        double start = seconds();
        check(set_input(context, 0, &input));
        check(compute(context));
        check(get_output(context, 0, scores, sizeof scores, &written));
        printf("%.3f ms\n", 1e3 * (seconds() - start));
    }

    uint32_t best = 0;
    for (uint32_t i = 0; i < written / sizeof *scores; i++) best = scores[i] > scores[best] ? i : best;
    printf("class %u\n", best);
    FILE *output = open_file(words[3], "wb");
    return fwrite(scores, 1, written, output) != written || fclose(output);
}
