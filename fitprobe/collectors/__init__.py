"""Memory counters of the process, its cgroup, malloc and child processes."""
