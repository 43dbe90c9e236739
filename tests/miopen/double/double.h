/* A HIP runtime with no GPU behind it, stricter than the real one.
 *
 * - The host cannot read or write a device address, and a kernel or a copy is refused any other.
 * - Work waits in its stream until something synchronises with it.
 * - Each process keeps a tally of what it holds, and a list of its faults, in $HIP_DOUBLE_REPORTS.
 */
#pragma once

#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* report.c */

enum tally { ALLOCATIONS, PINS, STREAMS, EVENTS, MODULES, ALLOCATIONS_EVER, LAUNCHES_EVER, TALLIES };

void tally(enum tally which, int change);
/* Records a misuse, and returns `error`. */
hipError_t fault(hipError_t error, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *setting(const char *name, const char *otherwise);

/* Once a kernel has failed, every call that touches the device does, as on a GPU. */
extern hipError_t sticky_error;

pthread_mutex_t *lock(void);
void unlock(pthread_mutex_t **held);
#define LOCKED __attribute__((cleanup(unlock))) pthread_mutex_t *held = lock()
#define REQUIRE_DEVICE LOCKED; if (sticky_error) return sticky_error

/* memory.c */

size_t total_bytes(void);
/* Where the host finds these bytes, or NULL unless they lie within one live allocation. */
char *behind(const void *device, size_t bytes);

/* streams.c */

/* Calls `run` later, with a copy of `payload`. */
hipError_t enqueue(hipStream_t stream, void (*run)(void *), const void *payload, size_t bytes);
void finish_all_streams(void);

/* device.c */

const char *architecture(void);
