/* What a kernel that was compiled for the CPU and the runtime know of each other. */
#pragma once

#include <stddef.h>

struct triple {
    unsigned x, y, z;
};

struct position {
    struct triple thread, block, threads, blocks;
    void (*barrier)(void);
};

/* A compiled kernel NAME exports one of these as NAME_entry. */
struct entry {
    void (*run_thread)(const char *arguments);
    struct position *position;
    int has_barriers;
    size_t argument_bytes;
    size_t pointers, pointer_offsets[8];
};
