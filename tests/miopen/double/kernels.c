/* A code object is two lines from compiler.py: its architecture, and the library that holds its kernels for the CPU. */
#include "double.h"
#include "kernel.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>
#include <ucontext.h>
#include <unistd.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 16, MOST_ARGUMENT_BYTES = 512 };

struct ihipModuleSymbol_t {
    const struct entry *entry;
    char name[256];
    hipFunction_t next;
};

struct ihipModule_t {
    void *library;
    hipFunction_t functions;
};

struct launch {
    const struct entry *entry;
    struct triple threads, grid;
    _Alignas(16) char arguments[MOST_ARGUMENT_BYTES];
};

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    char target[64], path[PATH_MAX];
    if (sscanf(image, "%63[^\n]\n%4095[^\n]", target, path) != 2)
        return fault(hipErrorInvalidImage, "not a code object");
    if (strncmp(target, architecture(), strcspn(architecture(), ":")))
        return fault(hipErrorNoBinaryForGpu, "code for %s is loaded on %s", target, architecture());
    *module = calloc(1, sizeof **module);
    (*module)->library = dlopen(path, RTLD_NOW);
    tally(MODULES, 1);
    return hipSuccess;
}

hipError_t hipModuleLoad(hipModule_t *module, const char *path) {
    char image[2 * PATH_MAX] = "";
    FILE *file = fopen(path, "r");
    if (!file) return fault(hipErrorFileNotFound, "%s cannot be read", path);
    fread(image, 1, sizeof image - 1, file);
    fclose(file);
    return hipModuleLoadData(module, image);
}

/* The library stays open, for launches that are still waiting. */
hipError_t hipModuleUnload(hipModule_t module) {
    for (hipFunction_t function; (function = module->functions); free(function)) module->functions = function->next;
    free(module);
    tally(MODULES, -1);
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *found, hipModule_t module, const char *name) {
    LOCKED;
    char symbol[300];
    snprintf(symbol, sizeof symbol, "%s_entry", name);
    hipFunction_t function = malloc(sizeof *function);
    const struct entry *entry = module->library ? dlsym(module->library, symbol) : NULL;
    *function = (struct ihipModuleSymbol_t){entry, "", module->functions};
    snprintf(function->name, sizeof function->name, "%s", name);
    *found = module->functions = function;
    return hipSuccess;
}

/* Threads that meet at barriers each have a stack, and take turns. A context switch proper costs a system call. */

static struct fiber {
    void *resume[5];
    bool started, done;
} fibers[MOST_THREADS], scheduler, *current;
static const struct launch *running;

static __attribute__((noinline)) void jump_to(struct fiber *fiber) { __builtin_longjmp(fiber->resume, 1); }

static __attribute__((noinline)) void barrier(void) {
    if (!__builtin_setjmp(current->resume)) jump_to(&scheduler);
}

static void live(void) {
    for (;; barrier()) {
        running->entry->run_thread(running->arguments);
        current->done = true;
    }
}

static __attribute__((noinline)) void take_turn(struct fiber *fiber) {
    static ucontext_t context;
    current = fiber;
    if (__builtin_setjmp(scheduler.resume)) return;
    if (fiber->started) jump_to(fiber);
    fiber->started = true;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
    makecontext(&context, live, 0);
    setcontext(&context);
}

#define EACH(at, sizes) \
    for ((at).z = (sizes).z; (at).z--;) for ((at).y = (sizes).y; (at).y--;) for ((at).x = (sizes).x; (at).x--;)

/* The last thread goes first: MIOpen's softmax counts on the first being no quicker than the rest. */
static void run_block(struct position *position) {
    /* The grid may end inside its last block. */
    struct triple active = position->threads;
    active.x = MIN(active.x, running->grid.x - position->block.x * active.x);
    active.y = MIN(active.y, running->grid.y - position->block.y * active.y);
    active.z = MIN(active.z, running->grid.z - position->block.z * active.z);
    if (!running->entry->has_barriers) {
        EACH(position->thread, active) running->entry->run_thread(running->arguments);
        return;
    }
    struct fiber *fiber = fibers;
    EACH(position->thread, active) fiber++->done = false;
    for (bool busy = true; busy;) {
        busy = false, fiber = fibers;
        EACH(position->thread, active) {
            if (!fiber->done) take_turn(fiber);
            busy |= !fiber++->done;
        }
    }
}

static void run_grid(void *payload) {
    running = payload;
    struct position *position = running->entry->position;
    struct triple grid = running->grid, threads = running->threads;
    struct triple blocks = {howmany(grid.x, threads.x), howmany(grid.y, threads.y), howmany(grid.z, threads.z)};
    *position = (struct position){.threads = threads, .blocks = blocks, .barrier = barrier};
    EACH(position->block, position->blocks) run_block(position);
}

static hipError_t prepare(struct launch *launch, const char *name, void **extra) {
    const struct entry *entry = launch->entry;
    size_t bytes = *(size_t *)extra[3];
    if (bytes < entry->argument_bytes || entry->argument_bytes > MOST_ARGUMENT_BYTES)
        return fault(hipErrorInvalidValue, "%s takes %zu bytes, and is given %zu", name, entry->argument_bytes, bytes);
    memcpy(launch->arguments, extra[1], entry->argument_bytes);
    for (size_t index = 0; index < entry->pointers; index++) {
        void **pointer = (void **)(launch->arguments + entry->pointer_offsets[index]), *given = *pointer;
        if (!(*pointer = behind(given, 1)))
            sticky_error = fault(hipErrorIllegalAddress, "%s is given %p, which is not device memory", name, given);
    }
    return sticky_error;
}

/* The grid is counted in threads. */
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z,
                                    uint32_t x, uint32_t y, uint32_t z, size_t shared_bytes, hipStream_t stream,
                                    void **parameters, void **extra, hipEvent_t start, hipEvent_t end, uint32_t flags) {
    REQUIRE_DEVICE;
    /* A test makes this file to have the next kernel crash. */
    if (getenv("HIP_DOUBLE_CRASH") && !unlink(getenv("HIP_DOUBLE_CRASH"))) return sticky_error = hipErrorLaunchFailure;
    struct launch launch = {function->entry, {x, y, z}, {grid_x, grid_y, grid_z}};
    hipError_t error = hipSuccess;
    if (!launch.entry && !getenv("HIP_DOUBLE_SKIP_GPU_ONLY_KERNELS"))
        return fault(hipErrorNoBinaryForGpu, "%s cannot run on the CPU", function->name);
    if (x * y * z > MOST_THREADS)
        return fault(hipErrorInvalidConfiguration, "%s has too many threads", function->name);
    if (launch.entry) error = prepare(&launch, function->name, extra);
    if (!error && start) error = hipEventRecord(start, stream);
    if (!error && launch.entry) error = enqueue(stream, run_grid, &launch, sizeof launch);
    if (!error && end) error = hipEventRecord(end, stream);
    tally(LAUNCHES_EVER, 1);
    return error;
}
