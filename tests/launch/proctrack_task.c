/* A Slurm plugin that signals as proctrack/cgroup does, but needs no cgroup: SIGKILL reaches every process of a
 * step, and other signals only its tasks, which are slurmstepd's children. It is linked against
 * proctrack/linuxproc, which supplies the rest. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>

const char plugin_type[] = "proctrack/task";
int proctrack_p_get_pids(uint64_t stepd, pid_t **pids, int *count);

static int parent_of(pid_t pid) {
    char line[256];
    int parent = 0;
    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *status = fopen(line, "r");
    if (!status) return 0;
    while (fgets(line, sizeof line, status) && sscanf(line, "PPid: %d", &parent) != 1) {}
    fclose(status);
    return parent;
}

int proctrack_p_signal(uint64_t stepd, int number) {
    pid_t *pids = NULL;
    int count = 0;
    if (stepd) proctrack_p_get_pids(stepd, &pids, &count);
    for (int i = 0; i < count; i++)
        if (pids[i] != stepd && (number == SIGKILL || parent_of(pids[i]) == stepd)) kill(pids[i], number);
    return 0;
}
