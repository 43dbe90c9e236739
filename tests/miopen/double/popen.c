/* MIOpen starts its compilers by fixed paths. Preloaded, this hands those commands to compiler.py. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

FILE *popen(const char *command, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "popen");
    const char *name = strstr(command, "/clang"), *start = name;
    if (!name) return real(command, mode);
    while (start > command && !strchr(" ;", start[-1])) start--;
    char *changed;
    if (asprintf(&changed, "%.*s%s%s", (int)(start - command), command, getenv("HIP_DOUBLE_COMPILER"),
                 name + strcspn(name, " ")) < 0)
        abort();
    FILE *pipe = real(changed, mode);
    free(changed);
    return pipe;
}
