"""Limits as Linux's control groups show them, in files made here."""

from types import SimpleNamespace

import pytest

from steepest import memory

UNLIMITED = 2**63 - 4096


def v1(folder, limit):
    stat = "inactive_file 0\ntotal_inactive_file 100"
    return {
        f"{folder}/memory.{name}": text
        for name, text in [("limit_in_bytes", limit), ("usage_in_bytes", 300), ("stat", stat)]
    }


def v2(folder, limit):
    return {
        f"{folder}/memory.{name}": text
        for name, text in [("max", limit), ("current", 300), ("stat", "inactive_file 100")]
    }


SLURM_V1 = v1("memory", UNLIMITED) | v1("memory/slurm/job_7", 1000) | v1("memory/slurm/job_7/step_0", UNLIMITED)


@pytest.mark.parametrize(
    ("memberships", "files", "free"),
    [
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/system.slice\n", SLURM_V1, 800),
        ("4:memory:/slurm/job_7/step_0\n0::/system.slice\n", SLURM_V1, 800),
        ("4:memory:/docker/3f2a\n", v1("memory", 1000), 800),
        ("4:memory:/\n3:cpuset:/slurm/job_7\n", SLURM_V1, 5000),
        ("0::/job_7/step_0\n", v2("job_7", 1000) | v2("job_7/step_0", "max"), 800),
        ("0::/\n", v2(".", 1000), 800),
        (None, {}, 5000),
    ],
)
def test_the_tightest_limit_over_this_process_counts(tmp_path, monkeypatch, memberships, files, free):
    for name, text in (files | ({"own": memberships.strip()} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert memory.free_memory() == free
