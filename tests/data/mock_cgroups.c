/* Preloaded, this sends reads of the process's cgroups to a tree of files under $MOCK_ROOT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

FILE *fopen(const char *path, const char *mode) {
    char moved[4096];
    snprintf(moved, sizeof moved, "%s%s", getenv("MOCK_ROOT"), path);
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    return real(strstr(path, "/cgroup") ? moved : path, mode);
}

int sysinfo(struct sysinfo *machine) {
    *machine = (struct sysinfo){.totalram = 64, .mem_unit = 1 << 30}; /* and no swap */
    return 0;
}
