#define _GNU_SOURCE
#include "double.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

hipError_t sticky_error;

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

pthread_mutex_t *lock(void) {
    pthread_mutex_lock(&mutex);
    return &mutex;
}

void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }

const char *setting(const char *name, const char *otherwise) { return getenv(name) ?: otherwise; }

static int open_report(const char *suffix, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.%s", setting("HIP_DOUBLE_REPORTS", "/nowhere"), getpid(), suffix);
    int file = open(path, flags | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) {
        perror("HIP double: HIP_DOUBLE_REPORTS must name a folder");
        abort();
    }
    return file;
}

/* The file is mapped, so it is up to date however the process ends. */
void tally(enum tally which, int change) {
    static long counts[TALLIES];
    static char *page;
    LOCKED;
    if (!page) {
        int file = open_report("tally", O_RDWR);
        if (ftruncate(file, PAGE) || (page = mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED) abort();
        close(file);
    }
    counts[which] += change;
    snprintf(page, PAGE,
             "allocations %9ld\npins %9ld\nstreams %9ld\nevents %9ld\nmodules %9ld\n"
             "allocations_ever %9ld\nlaunches_ever %9ld\n",
             counts[ALLOCATIONS], counts[PINS], counts[STREAMS], counts[EVENTS], counts[MODULES],
             counts[ALLOCATIONS_EVER], counts[LAUNCHES_EVER]);
}

hipError_t fault(hipError_t error, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    int file = open_report("faults", O_WRONLY | O_APPEND);
    dprintf(file, "%s\n", message);
    close(file);
    fprintf(stderr, "HIP double: %s\n", message);
    return error;
}

/* Stands behind every function that MIOpen imports and the double lacks. */
void unsimulated(const char *name) {
    fault(hipErrorNotSupported, "%s is not simulated", name);
    abort();
}
