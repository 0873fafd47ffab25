/* Classifies a batch of images with an exported model, whose name is "cnn".
 *
 *   classify INPUT BATCH OUTPUT      both files hold float32
 */
#include <stdio.h>
#include <stdlib.h>

#include "cnn.h"

static void check(int succeeded, const char *problem) {
    if (!succeeded) fprintf(stderr, "%s\n", problem), exit(1);
}

int main(int count, char **words) {
    check(count == 4, "usage: classify INPUT BATCH OUTPUT");
    cnn_model *model = cnn_create(0); /* on every core */
    check(model != NULL, cnn_last_error());

    const nncomp_tensor_info *image = cnn_input(0);
    printf("%s takes '%s', whose first axis is '%s'\n", cnn_target(model), image->name, image->axes[0]);
    size_t batch = atoi(words[2]), elements = batch * image->shape[1] * image->shape[2] * image->shape[3];
    float *pixels = malloc(elements * sizeof *pixels);
    FILE *file = fopen(words[1], "rb");
    check(file && pixels && fread(pixels, sizeof *pixels, elements, file) == elements, "cannot read the images");
    fclose(file);

    /* Only the sizes that the model leaves open need giving. With no data, an output is allocated. */
    nncomp_tensor input = {pixels, {batch}}, output = {NULL, {0}};
    check(cnn_run(model, &input, &output) == 0, cnn_last_error());

    elements = output.shape[0] * output.shape[1];
    file = fopen(words[3], "wb");
    check(file && fwrite(output.data, sizeof(float), elements, file) == elements && !fclose(file), "cannot write");
    free(pixels);
    cnn_destroy(model); /* this also frees the output */
    return 0;
}
