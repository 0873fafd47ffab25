/* What this process may use of the machine: cores, memory and instructions. */

/* A limit that a cgroup may set, as a number or as a ratio. Version 2 has no `controller`. */
struct limit { const char *controller, *file, *divisor_file; };

/* How many numbers the file starts with, or -1 if there is no such file. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char *path;
    if (asprintf(&path, "%s/%s", folder, name) < 0) return -1;
    FILE *file = fopen(path, "re");
    int count = file ? fscanf(file, "%ld %ld", first, second) : -1;
    if (file) fclose(file);
    return free(path), count;
}

/* Lowers `least` to the limits of a group and of those above it. Gives whether any but the root of
 * the mount has the file. */
static int read_upwards(struct limit limit, const char *group, int64_t *least) {
    char *folder;
    if (asprintf(&folder, "/sys/fs/cgroup/%s%s", limit.controller, group) < 0) return 0;
    char *root_end = folder + strlen(folder) - strlen(group);
    int exists = 0;
    for (char *end = root_end + strlen(group); end; end = strrchr(root_end, '/')) {
        long number, divisor = 1, unused;
        *end = 0;
        int count = read_numbers(folder, limit.file, &number, &divisor);
        exists |= count >= 0 && end > root_end;
        if (count < 1 || number < 0) continue; /* "max" or -1: no limit */
        if (limit.divisor_file && read_numbers(folder, limit.divisor_file, &divisor, &unused) < 1) continue;
        if (divisor > 0 && (number = number / divisor + (number % divisor > 0)) < *least) *least = number;
    }
    return free(folder), exists;
}

static int has_controller(char *list, const char *wanted) {
    for (char *name; (name = strsep(&list, ","));)
        if (!strcmp(name, wanted)) return 1;
    return 0;
}

/* `most`, or less if this process's group or one above it says so. */
static int64_t within(int64_t most, struct limit limit) {
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char *line = NULL;
    read_upwards(limit, "", &most);
    for (size_t size = 0; groups && getline(&line, &size, groups) > 0;) {
        char *group = line, *controllers = (strsep(&group, ":"), strsep(&group, ":"));
        if (!group || !has_controller(controllers, limit.controller)) continue;
        group[strcspn(group, "\n")] = 0;
        /* A container may have only its own branch mounted, so leading names are dropped in turn. */
        while (group && *group && !read_upwards(limit, group, &most)) group = strchr(group + 1, '/');
    }
    if (groups) fclose(groups);
    return free(line), most;
}

/* The cores in the affinity mask, or fewer if a cgroup of either version sets a quota. */
int64_t nncomp_available_threads(void) {
    cpu_set_t mask;
    int64_t cores = sched_getaffinity(0, sizeof mask, &mask) ? get_nprocs() : CPU_COUNT(&mask);
    cores = within(cores, (struct limit){"", "cpu.max", NULL});
    cores = within(cores, (struct limit){"cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"});
    return cores < 1 ? 1 : cores < MAX_THREADS ? cores : MAX_THREADS;
}

/* What the machine and the cgroup allow, less what the process holds apart from files. */
int64_t nncomp_available_memory(void) {
    struct sysinfo machine;
    if (sysinfo(&machine)) return INT64_MAX;
    int64_t room = machine.totalram * machine.mem_unit, swap = machine.totalswap * machine.mem_unit;
    room = within(room, (struct limit){"", "memory.max", NULL});
    room = within(room, (struct limit){"memory", "memory.limit_in_bytes", NULL});
    if (swap) {
        room += within(swap, (struct limit){"", "memory.swap.max", NULL});
        room = within(room, (struct limit){"memory", "memory.memsw.limit_in_bytes", NULL});
    }
    long resident = 0, of_files = 0;
    FILE *pages = fopen("/proc/self/statm", "re");
    if (pages && fscanf(pages, "%*s %ld %ld", &resident, &of_files) == 2)
        room -= (resident - of_files) * sysconf(_SC_PAGESIZE);
    if (pages) fclose(pages);
    return room;
}

/* On x86-64, one register of a CPUID leaf, or XCR0 for leaf -1. Elsewhere, getauxval(leaf). */
uint64_t nncomp_cpu_word(int64_t leaf, int64_t subleaf, int64_t index) {
#ifdef __x86_64__
    unsigned words[4] = {0};
    if (!__get_cpuid_count(leaf < 0 ? 1 : leaf, subleaf, words, words + 1, words + 2, words + 3))
        return 0;
    if (leaf >= 0) return words[index & 3];
    if (!(words[2] & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(words[0]), "=d"(words[3]) : "c"(0));
    return words[0];
#else
    (void)subleaf, (void)index;
    return getauxval(leaf);
#endif
}
