"""Memory limits, in made-up hierarchies of control groups."""

from types import SimpleNamespace

import psutil
import pytest

from compiled_lora.utils import host_memory

HOST = 10**6
VERSIONS = {
    1: SimpleNamespace(
        membership="5:cpu:/other\n4:hugetlb,memory:{}\n0::/\n",
        source="cgroup cgroup rw,hugetlb,memory",
        files=("limit_in_bytes", "usage_in_bytes", "total_"),
        unlimited=2**63 - 4096,
    ),
    2: SimpleNamespace(
        membership="0::{}\n",
        source="cgroup2 cgroup2 rw,nsdelegate",
        files=("max", "current", ""),
        unlimited="max",
    ),
}


@pytest.fixture(autouse=True)
def made_up_host(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))


@pytest.mark.parametrize("version", VERSIONS.values(), ids=map(str, VERSIONS))
@pytest.mark.parametrize(
    ("own", "root", "limits", "expected"),
    [
        ("/", "/", {".": 1000}, 500),
        ("/", "/", {".": None}, HOST),
        ("/", "/", {".": 100}, 0),
        ("/slurm/job:7", "/", {"slurm": None, "slurm/job:7": 1000, "slurm/job:8": 600}, 500),
        ("/slurm/job/step", "/", {"slurm": 900, "slurm/job": None, "slurm/job/step": 1000}, 400),
        ("/docker/id/service", "/docker/id", {".": 2000, "service": 1000}, 500),
        ("/elsewhere", "/docker/id", {".": 1000}, 500),
    ],
    ids=["container", "no limit", "over it", "own", "above", "part mounted", "not mounted"],
)
def test_the_tightest_limit_counts(tmp_path, version, own, root, limits, expected):
    mount = tmp_path / "mount"
    (tmp_path / "cgroup").write_text(version.membership.format(own))
    (tmp_path / "mountinfo").write_text(
        f"23 1 8:1 / / rw - ext4  rw\n36 23 0:33 {root} {mount} rw shared:9 - {version.source}\n"
    )
    limit_file, usage_file, prefix = version.files
    for name, limit in limits.items():
        (mount / name).mkdir(parents=True, exist_ok=True)
        (mount / name / f"memory.{limit_file}").write_text(f"{limit or version.unlimited}\n")
        (mount / name / f"memory.{usage_file}").write_text("700\n")
        page_cache = f"{prefix}active_file 150\n{prefix}inactive_file 50\n"
        (mount / name / "memory.stat").write_text(f"anon 500\n{page_cache}")
    assert host_memory.available_memory() == expected


def test_a_system_without_cgroups():
    assert host_memory.available_memory() == HOST
