#include "double.h"

#include <stddef.h>
#include <time.h>

struct work {
    void (*run)(void *);
    struct work *next;
    max_align_t payload[];
};

struct ihipStream_t {
    struct work *first, **end;
    hipStream_t next;
};

struct ihipEvent_t {
    hipStream_t stream;
    int pending;
    double milliseconds;
};

static hipStream_t streams;

/* The null stream is not one of them: work there would not be ordered with the engine's. */
static hipStream_t *link_to(hipStream_t stream) {
    hipStream_t *link = &streams;
    while (*link && *link != stream) link = &(*link)->next;
    if (!*link) fault(hipErrorInvalidHandle, "%p is not a stream that was created", (void *)stream);
    return *link ? link : NULL;
}

static void finish(hipStream_t stream) {
    for (struct work *work; (work = stream->first); free(work)) {
        stream->first = work->next;
        work->run(work->payload);
    }
    stream->end = &stream->first;
}

void finish_all_streams(void) {
    for (hipStream_t stream = streams; stream; stream = stream->next) finish(stream);
}

hipError_t enqueue(hipStream_t stream, void (*run)(void *), const void *payload, size_t bytes) {
    if (!link_to(stream)) return hipErrorInvalidHandle;
    struct work *work = malloc(sizeof *work + bytes);
    *work = (struct work){run};
    memcpy(work->payload, payload, bytes);
    *stream->end = work;
    stream->end = &work->next;
    return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *created, unsigned flags) {
    REQUIRE_DEVICE;
    hipStream_t stream = malloc(sizeof *stream);
    *stream = (struct ihipStream_t){NULL, &stream->first, streams};
    *created = streams = stream;
    tally(STREAMS, 1);
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    LOCKED;
    hipStream_t *link = link_to(stream);
    if (!link) return hipErrorInvalidHandle;
    finish(stream);
    *link = stream->next;
    free(stream);
    tally(STREAMS, -1);
    return sticky_error;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    LOCKED;
    if (!link_to(stream)) return hipErrorInvalidHandle;
    finish(stream);
    return sticky_error;
}

hipError_t hipDeviceSynchronize(void) {
    LOCKED;
    finish_all_streams();
    return sticky_error;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    tally(EVENTS, 1);
    return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t *event) { return hipEventCreateWithFlags(event, hipEventDefault); }

hipError_t hipEventSynchronize(hipEvent_t event) {
    LOCKED;
    if (event->pending) finish(event->stream);
    return sticky_error;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    hipEventSynchronize(event);
    free(event);
    tally(EVENTS, -1);
    return hipSuccess;
}

static void stamp(void *payload) {
    hipEvent_t event = *(hipEvent_t *)payload;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    event->pending--;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    REQUIRE_DEVICE;
    hipError_t error = enqueue(stream, stamp, &event, sizeof event);
    event->stream = stream;
    event->pending += !error;
    return error;
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
    REQUIRE_DEVICE;
    if (!start->stream || !end->stream || start->pending || end->pending)
        return fault(hipErrorNotReady, "the time between events is asked before both have happened");
    *milliseconds = (end->milliseconds - start->milliseconds) * atof(setting("HIP_DOUBLE_CLOCK_RATE", "1"));
    return hipSuccess;
}
