/* timer WEIGHTS [--stream] INPUT.npy...
 *
 * Prints the seconds up to the first answer, and then, for each line that it reads, those of one pass over the inputs.
 * It is compiled beside a library called "model", whose example reads the files.
 */
#define main example_main
#include "example.c"
#undef main

#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void pass(model_handle *model, int is_stream, tensmith_tensor *inputs, int steps) {
    model_handle *stream = NULL;
    tensmith_error error;
    if (is_stream && model_stream(model, &stream, &error)) exit(complain("stream", error.message));
    for (int n = 0; n < steps; n++) {
        tensmith_tensor outputs[OUTPUTS] = {{0}};
        if (model_run(is_stream ? stream : model, inputs + n * INPUTS, outputs, &error))
            exit(complain("run", error.message));
        for (int place = 0; place < OUTPUTS; place++) free(outputs[place].data);
    }
    model_free(stream);
}

int main(int argc, char **argv) {
    int is_stream = !strcmp(argv[2], "--stream"), filled = 0;
    tensmith_tensor *inputs = calloc((size_t)argc * INPUTS, sizeof *inputs);
    for (char **path = argv + 2 + is_stream; *path; path++) {
        while (!takes_file(&model_inputs[filled % INPUTS], is_stream)) filled++;
        if (complain(*path, read_npy(*path, &inputs[filled++]))) return 1;
    }
    model_handle *model;
    tensmith_error error;
    double start = now();
    if (model_load(argv[1], 0, &model, &error)) return complain("load", error.message);
    do {
        pass(model, is_stream, inputs, (filled + INPUTS - 1) / INPUTS);
        printf("%.9f\n", now() - start);
        fflush(stdout);
    } while (getchar() == '\n' && (start = now()));
    model_free(model);
    return 0;
}
