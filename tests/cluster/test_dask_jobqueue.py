"""The manual's recipe for tasks and functions: Dask workers that are Slurm jobs."""

import os

import pytest
import torch

import steepest


def test_a_task_and_a_function_give_the_numbers_of_this_process(cluster, study, small_task, numbers, tmp_path):
    jobqueue, distributed = pytest.importorskip("dask_jobqueue"), pytest.importorskip("distributed")

    def train(run):
        model = torch.nn.Linear(4, 1)
        optimizer = run.optimizer(model)
        for _ in range(5):
            optimizer.zero_grad()
            (loss := (model(torch.ones(4)) - 3).square().sum()).backward()
            optimizer.step()
        return loss.item()

    # The node of this Slurm declares no memory, so the jobs ask for none.
    job = {"cores": 1, "job_cpu": 1, "memory": "4GB", "walltime": "00:10:00", "job_directives_skip": ["--mem"]}
    local = {
        "scheduler_options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        "worker_extra_args": ["--host 127.0.0.1", "--dashboard-address 127.0.0.1:0"],
        "log_directory": os.fspath(tmp_path),
    }
    with jobqueue.SLURMCluster(**job, **local) as workers, distributed.Client(workers) as client:
        workers.adapt(minimum_jobs=1, maximum_jobs=1)
        for subject in (small_task(), steepest.Function(train, higher_is_better=False)):
            there = study(subject, ["sgd"], cluster=client, workers=None, out=tmp_path / f"{subject.name}-there")
            assert numbers(there) == numbers(study(subject, ["sgd"], out=tmp_path / f"{subject.name}-here"))
        (done,) = client.run(lambda dask_worker: dask_worker.state.executed_count).values()
    assert done > 4
    assert len(cluster.jobs()) == 1
