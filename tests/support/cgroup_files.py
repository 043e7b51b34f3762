"""Builds a synthetic /proc/self/cgroup and /sys/fs/cgroup under a given root directory."""


def write_cgroup_files(root, membership, directories):
    (root / "proc/self").mkdir(parents=True, exist_ok=True)
    if membership is not None:
        (root / "proc/self/cgroup").write_text(membership)
    for name, files in directories.items():
        directory = root / "sys/fs/cgroup" / name
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, content in files.items():
            (directory / file_name).write_text(f"{content}\n")
