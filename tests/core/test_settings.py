import pytest

from gyoji.core.settings import count_usable_cores, get_usable_memory_mb

V2_LIMITS = {"cpu.max": "50000 100000", "memory.max": 300 << 20}
V2_UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max", "memory.high": "max"}
V1_MEMBERSHIP = "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7/step_0\n1:pids:/\n0::/"


def write_cgroups(root, membership, directories):
    files = {"proc/self/cgroup": membership} | {
        f"sys/fs/cgroup/{directory}/{name}": value
        for directory, limits in directories.items()
        for name, value in limits.items()
    }
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


def make_v1_limits(cgroup, quota_us=50_000, memory_bytes=300 << 20):
    return {
        f"cpu/{cgroup}": {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 100_000},
        f"memory/{cgroup}": {"memory.limit_in_bytes": memory_bytes},
    }


@pytest.mark.parametrize(
    ("membership", "directories"),
    [
        ("0::/", {".": V2_LIMITS}),
        ("0::/system.slice/gyoji.service", {"system.slice/gyoji.service": V2_LIMITS}),
        ("0::/job/step/task", {"job": V2_LIMITS, "job/step/task": V2_UNLIMITED}),
        ("0::/a/b", {"a": V2_LIMITS, "a/b": {"cpu.max": "900000 100000", "memory.max": 1 << 30}}),
        ("0::/a", {"a": V2_LIMITS | {"memory.max": "max", "memory.high": 300 << 20}}),
        (V1_MEMBERSHIP, make_v1_limits("slurm/job_7")),
        (V1_MEMBERSHIP, make_v1_limits(".")),
    ],
)
def test_the_lowest_limit_of_a_cgroup_and_its_ancestors_applies(tmp_path, membership, directories):
    write_cgroups(tmp_path, membership, directories)
    assert (count_usable_cores(tmp_path), get_usable_memory_mb(tmp_path)) == (1, 300)


@pytest.mark.parametrize(
    ("membership", "directories"),
    [
        ("0::/own", {"own": V2_UNLIMITED, "other": V2_LIMITS}),
        (V1_MEMBERSHIP, make_v1_limits("slurm", -1, 2**63) | make_v1_limits("slurm/job_8")),
    ],
)
def test_without_limits_the_whole_machine_is_usable(tmp_path, membership, directories):
    expected = count_usable_cores(tmp_path), get_usable_memory_mb(tmp_path)
    write_cgroups(tmp_path, membership, directories)
    assert (count_usable_cores(tmp_path), get_usable_memory_mb(tmp_path)) == expected
