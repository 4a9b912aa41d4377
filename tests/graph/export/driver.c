/* Runs the bundle "model" on the calls that come in on stdin. Each buffer ends where an unmapped page starts.
 *
 * In: the sizes, each input as its length and bytes, and each output's length. Out: the code, and then the error's
 * numbers and texts, or else the plan and the outputs.
 */
#define _DEFAULT_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "model.h"

enum { PAGE = 65536, INPUTS = sizeof(model_inputs) / 8, OUTPUTS = sizeof(model_outputs) / 8 };

static void *fenced(size_t bytes) {
    size_t whole = (bytes + PAGE - 1) / PAGE * PAGE;
    char *start = mmap(NULL, whole + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!bytes) return NULL;
    if (start == MAP_FAILED || mprotect(start + PAGE, whole, PROT_READ | PROT_WRITE)) abort();
    return memset(start + PAGE + whole - bytes, 0xFF, bytes);
}

static void take(void *place, size_t bytes, FILE *file) {
    if (bytes && fread(place, 1, bytes, file) != bytes) abort();
}

static void give(const void *place, size_t bytes) {
    if (bytes) fwrite(place, 1, bytes, stdout);
}

int main(void) {
    size_t room = (MODEL_WEIGHTS_BYTES + 7) / 8 * 8;
    void *weights = fenced(room);
    model_sizes sizes;
    take(weights, MODEL_WEIGHTS_BYTES, fopen("model.weights", "rb"));
    while (fread(&sizes, sizeof sizes, 1, stdin)) {
        void *buffers[INPUTS + OUTPUTS];
        size_t lengths[INPUTS + OUTPUTS];
        for (int i = 0; i < INPUTS + OUTPUTS; i++) {
            take(&lengths[i], sizeof(size_t), stdin);
            buffers[i] = fenced(lengths[i]);
            if (i < INPUTS) take(buffers[i], lengths[i], stdin);
        }
        model_inputs inputs;
        model_outputs outputs;
        memcpy(&inputs, buffers, sizeof inputs);
        memcpy(&outputs, buffers + INPUTS, sizeof outputs);

        model_plan plan;
        model_error error;
        int64_t code = model_measure(&sizes, &inputs, &plan, &error);
        if (!code) {
            size_t bytes = (size_t)plan.workspace_bytes;
            code = model_run(weights, MODEL_WEIGHTS_BYTES, &sizes, &inputs, &outputs, fenced(bytes), bytes, &error);
        }
        give(&code, sizeof code);
        if (code) {
            give(&error.position, 3 * sizeof(int64_t));
            printf("%s\n%s\n", error.subject, error.message);
        } else {
            give(&plan, sizeof plan);
            for (int i = INPUTS; i < INPUTS + OUTPUTS; i++) give(buffers[i], lengths[i]);
        }
    }
    return 0;
}
