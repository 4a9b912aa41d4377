/* Calls the `guarded` model in each wrong way, and from several threads. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static const float x[6] = {1, 2, 3, 4, 5, 6};
static const int64_t ids[6] = {0, 1, 2, 3, 4, 5}, offsets[7] = {0, 1, 2, 3, 4, 5, 6}, picks[3] = {0, 1, 2};
static const model_sizes sizes = {.batch = 3, .count = 6};
static const model_inputs inputs = {.x = x, .ids = ids, .offsets = offsets, .picks = picks};
static char *weights;
static size_t room;

typedef struct {
    float floats[5][6];
    int64_t first[3];
} results;

static model_outputs into(results *r) {
    model_outputs outputs = {r->floats[0], r->floats[1], r->floats[2], r->floats[3], r->first, r->floats[4]};
    memset(r, 0, sizeof *r);
    return outputs;
}

static void *repeat(void *wanted) {
    char *workspace = malloc(room + 64);
    for (int i = 0; i < 2000; i++) {
        results got;
        model_outputs outputs = into(&got);
        assert(!model_run(weights, MODEL_WEIGHTS_BYTES, &sizes, &inputs, &outputs, workspace + i % 64, room, NULL));
        assert(!memcmp(&got, wanted, sizeof got));
    }
    return workspace;
}

#define REFUSED(code, words, call) assert(call == MODEL_ERROR_##code && strstr(error.message, words))

int main(void) {
    const size_t whole = MODEL_WEIGHTS_BYTES;
    model_plan plan;
    model_error error;
    results wanted;
    model_outputs outputs = into(&wanted);
    weights = malloc(whole);
    assert(fread(weights, 1, whole, fopen("model.weights", "rb")) == whole);
    assert(model_measure(&sizes, &inputs, &plan, &error) == MODEL_OK && !*error.message);
    assert(plan.output_4.count == 3 && plan.output_5.shape[0] == 2 && plan.output_5.shape[1] == 2);
    room = (size_t)plan.workspace_bytes;
    char *space = malloc(room);

    REFUSED(POINTER, "sizes is null", model_measure(NULL, &inputs, &plan, &error));
    REFUSED(POINTER, "inputs is null", model_measure(&sizes, NULL, &plan, &error));
    REFUSED(POINTER, "plan is null", model_measure(&sizes, &inputs, NULL, &error));
    REFUSED(POINTER, "weights is null", model_run(NULL, whole, &sizes, &inputs, &outputs, space, room, &error));
    REFUSED(POINTER, "aligned to 8", model_run(weights + 4, whole, &sizes, &inputs, &outputs, space, room, &error));
    REFUSED(POINTER, "outputs is null", model_run(weights, whole, &sizes, &inputs, NULL, space, room, &error));
    REFUSED(POINTER, "workspace is null", model_run(weights, whole, &sizes, &inputs, &outputs, NULL, room, &error));
    model_inputs no_ids = {.x = x, .offsets = offsets, .picks = picks};
    REFUSED(POINTER, "ids is null", model_run(weights, whole, &sizes, &no_ids, &outputs, space, room, &error));
    model_outputs none = {0};
    REFUSED(POINTER, "output.0 is null", model_run(weights, whole, &sizes, &inputs, &none, space, room, &error));

    const struct {
        model_sizes sizes;
        const char *words;
    } absurd[] = {
        {{-1, 6}, "batch is -1"},
        {{3, INT64_MIN}, "count is -9223372036854775808"},
        {{INT64_MAX, 6}, "batch is 9223372036854775807"},
        {{INT64_C(1) << 53, 6}, "too large"},
        {{3, INT64_C(1) << 53}, "too large"},
        {{5, 6}, "batch + -5 != 0, because of line 3"},
    };
    for (size_t i = 0; i < sizeof absurd / sizeof *absurd; i++) {
        const model_sizes *given = &absurd[i].sizes;
        REFUSED(SIZE, absurd[i].words, model_measure(given, &inputs, &plan, &error));
        REFUSED(SIZE, absurd[i].words, model_run(weights, whole, given, &inputs, &outputs, space, room, &error));
    }

    REFUSED(WORKSPACE, "need", model_run(weights, whole, &sizes, &inputs, &outputs, space, room - 1, &error));
    assert(error.value == (int64_t)room - 1 && error.limit == (int64_t)room);
    REFUSED(WEIGHTS, "cut short", model_run(weights, whole - 1, &sizes, &inputs, &outputs, space, room, &error));
    REFUSED(WEIGHTS, "cut short", model_run(weights, 0, &sizes, &inputs, &outputs, space, room, &error));
    assert(model_run(weights, 0, &sizes, &inputs, &outputs, space, room, NULL) == MODEL_ERROR_WEIGHTS);

    assert(model_run(weights, whole, &sizes, &inputs, &outputs, space, room, &error) == MODEL_OK);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) assert(!pthread_create(&threads[i], NULL, repeat, &wanted));
    for (int i = 0; i < 4; i++) assert(!pthread_join(threads[i], NULL));
    return 0;
}
