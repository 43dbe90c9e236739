#include "double.h"

#include <sys/mman.h>

enum { PAGE = 4096, ALIGNMENT = 256, POISON = 0xff };

/* A device address is its memory's with this bit set, which no processor lets the host follow. */
static const uintptr_t DEVICE_BIT = (uintptr_t)1 << 62;

struct range {
    char *start;
    size_t bytes;
    struct range *next;
};

static struct range *allocations, *pins;
static size_t used_bytes;

static size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

static bool is_device(const void *address) { return (uintptr_t)address & DEVICE_BIT; }

static void insert(struct range **list, char *start, size_t bytes) {
    struct range *range = malloc(sizeof *range);
    *range = (struct range){start, bytes, *list};
    *list = range;
}

/* Returns its size, or 0 if no range starts there. */
static size_t take_out(struct range **list, const void *start) {
    for (; *list; list = &(*list)->next) {
        struct range *range = *list;
        if (range->start != start) continue;
        size_t bytes = range->bytes;
        *list = range->next;
        free(range);
        return bytes;
    }
    return 0;
}

static struct range *containing(struct range *range, const char *start, size_t bytes) {
    while (range && !(range->start <= start && start + bytes <= range->start + range->bytes)) range = range->next;
    return range;
}

size_t total_bytes(void) { return strtoull(setting("HIP_DOUBLE_BYTES", "4294967296"), NULL, 10); }

char *behind(const void *device, size_t bytes) {
    return containing(allocations, device, bytes) ? (char *)((uintptr_t)device ^ DEVICE_BIT) : NULL;
}

/* The memory starts as NaNs, and ends at a page that stops a kernel which overruns it. */
hipError_t hipMalloc(void **device, size_t bytes) {
    REQUIRE_DEVICE;
    *device = NULL;
    if (!bytes) return hipSuccess;
    if (bytes > total_bytes() - used_bytes) return hipErrorOutOfMemory;
    size_t mapped = round_up(bytes, PAGE);
    char *pages = mmap(NULL, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + mapped, PAGE, PROT_NONE)) abort();
    memset(pages, POISON, mapped);
    *device = (void *)((uintptr_t)(pages + mapped - round_up(bytes, ALIGNMENT)) | DEVICE_BIT);
    insert(&allocations, *device, bytes);
    used_bytes += bytes;
    tally(ALLOCATIONS, 1);
    tally(ALLOCATIONS_EVER, 1);
    return hipSuccess;
}

hipError_t hipFree(void *device) {
    REQUIRE_DEVICE;
    if (!device) return hipSuccess;
    finish_all_streams();
    size_t bytes = take_out(&allocations, device);
    if (!bytes) return fault(hipErrorInvalidValue, "hipFree of %p, which is not allocated", device);
    munmap((void *)(((uintptr_t)device ^ DEVICE_BIT) / PAGE * PAGE), round_up(bytes, PAGE) + PAGE);
    used_bytes -= bytes;
    tally(ALLOCATIONS, -1);
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total) {
    *total = total_bytes();
    *free_bytes = *total - used_bytes;
    return sticky_error;
}

hipError_t hipHostRegister(void *host, size_t bytes, unsigned flags) {
    REQUIRE_DEVICE;
    if (is_device(host) || containing(pins, host, 1)) return fault(hipErrorInvalidValue, "%p cannot be pinned", host);
    insert(&pins, host, bytes);
    tally(PINS, 1);
    return hipSuccess;
}

hipError_t hipHostUnregister(void *host) {
    REQUIRE_DEVICE;
    finish_all_streams();
    if (!take_out(&pins, host)) return fault(hipErrorHostMemoryNotRegistered, "%p is not pinned", host);
    tally(PINS, -1);
    return hipSuccess;
}

struct transfer {
    char *target;
    const char *source;
    size_t target_pitch, source_pitch, width, rows;
    /* Memory that is not pinned is read during the call. */
    char *snapshot;
    int byte;
};

static void copy_rows(void *payload) {
    struct transfer *copy = payload;
    const char *source = copy->snapshot ?: copy->source;
    for (size_t row = 0; row < copy->rows; row++)
        memcpy(copy->target + row * copy->target_pitch, source + row * copy->source_pitch, copy->width);
    free(copy->snapshot);
}

static void fill(void *payload) {
    struct transfer *fill = payload;
    memset(fill->target, fill->byte, fill->width);
}

static char *locate(const void *address, size_t bytes, bool on_device) {
    char *found = on_device ? behind(address, bytes) : is_device(address) ? NULL : (char *)address;
    if (!found)
        fault(hipErrorInvalidValue, "%zu bytes at %p are not %s memory", bytes, address, on_device ? "device" : "host");
    return found;
}

hipError_t hipMemcpy2DAsync(void *target, size_t target_pitch, const void *source, size_t source_pitch, size_t width,
                            size_t rows, hipMemcpyKind kind, hipStream_t stream) {
    REQUIRE_DEVICE;
    if (!width || !rows) return hipSuccess;
    if (width > target_pitch || width > source_pitch) return fault(hipErrorInvalidPitchValue, "rows overlap");
    bool to_device = kind == hipMemcpyHostToDevice || kind == hipMemcpyDeviceToDevice;
    bool from_device = kind == hipMemcpyDeviceToHost || kind == hipMemcpyDeviceToDevice;
    size_t source_bytes = (rows - 1) * source_pitch + width;
    struct transfer copy = {
        locate(target, (rows - 1) * target_pitch + width, to_device),
        locate(source, source_bytes, from_device),
        target_pitch, source_pitch, width, rows,
    };
    if (!copy.target || !copy.source) return hipErrorInvalidValue;
    if (!from_device && !containing(pins, source, source_bytes))
        copy.snapshot = memcpy(malloc(source_bytes), source, source_bytes);
    return enqueue(stream, copy_rows, &copy, sizeof copy);
}

hipError_t hipMemcpyAsync(void *target, const void *source, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    return hipMemcpy2DAsync(target, bytes, source, bytes, bytes, 1, kind, stream);
}

hipError_t hipMemcpyWithStream(void *target, const void *source, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    return hipMemcpyAsync(target, source, bytes, kind, stream) ?: hipStreamSynchronize(stream);
}

hipError_t hipMemsetAsync(void *device, int byte, size_t bytes, hipStream_t stream) {
    REQUIRE_DEVICE;
    if (!bytes) return hipSuccess;
    struct transfer work = {.target = locate(device, bytes, true), .width = bytes, .byte = byte};
    return work.target ? enqueue(stream, fill, &work, sizeof work) : hipErrorInvalidValue;
}
