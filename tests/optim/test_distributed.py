"""Every rule under DistributedDataParallel and FSDP, on two gloo processes that talk over loopback."""

import contextlib
import copy
import datetime
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from optim_catalog import CLASSES, RULES, assert_close, assert_equal, noise
from torch import distributed, nn

# FSDP's gradients have no graph, which ESGD needs. A variant of a class is sharded as the class is.
NAMES = [*CLASSES, "momentum", "cautious"]
CHECKS = [
    *(f"ddp {name} fused" for name in NAMES),
    *(f"fsdp {name} fused" for name in NAMES if name != "ESGD"),
    *(f"{kind} {name} foreach" for kind in ("ddp", "fsdp") for name in ("momentum", "NAdam", "LAMB", "Muon")),
    *(f"checkpoint {name} fused" for name in ("AdamW", "NAdam", "Muon", "LAMB", "SOAP", "KLSOAP")),
]
STEPS = 3


def make_model():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)).double()  # five rows shard unevenly
    for seed, param in enumerate(model.parameters()):
        param.data = noise(param.shape, seed, torch.float64) / 2
    return model


def fit(model, optimizer, ranks, steps=range(STEPS)):
    for step in steps:
        batch = torch.cat([noise((8, 5), 10 * step + rank, torch.float64) for rank in ranks])
        optimizer.zero_grad()
        graph = getattr(optimizer, "needs_graph", False)
        with model.no_sync() if graph and hasattr(model, "no_sync") else contextlib.nullcontext():
            loss = (model(batch) - 1).square().mean()
            loss.backward(create_graph=graph)
        optimizer.step(lambda loss=loss: loss)
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p.detach() for p in model.parameters()]


@functools.cache
def one_process_result(name):
    model, alone = make_model(), {"synchronize": False} if name in ("Eve", "ESGD") else {}
    return fit(model, RULES[name](model.parameters(), **alone), [0, 1])


@functools.cache
def wrapped_model(is_sharded):
    """Give the model and its first weights. Wrapping takes longer than training, so all checks share it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if is_sharded:
        model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(make_model())
    return model, [param.detach().clone() for param in model.parameters()]


def check(kind, name, path):
    """Two processes with half of each batch must end where one does with all of it."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    rank = [distributed.get_rank()]
    model, first_weights = wrapped_model(kind != "ddp")
    for param, weight in zip(model.parameters(), first_weights, strict=True):
        param.detach().copy_(weight)
    options = {"foreach": path == "foreach"}
    optimizer = RULES[name](model.parameters(), **options)
    steps = range(STEPS)
    if kind == "checkpoint":
        fit(model, optimizer, rank, range(2))
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
        optimizer, steps = RULES[name](model.parameters()), range(2, STEPS)
        set_optimizer_state_dict(model, optimizer, saved)
    result = fit(model, optimizer, rank, steps)
    flat = torch.cat([value.flatten() for value in result])
    distributed.broadcast(first := flat.clone(), 0)
    assert_equal(flat, first)
    assert_close(result, one_process_result(name), 1e-8)


def run_rank(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=30))
    outcomes = {}
    for name in CHECKS:
        try:
            check(*name.split())
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.barrier()


@pytest.mark.skipif(sys.platform != "linux" or not distributed.is_available(), reason="needs gloo on the device lo")
def test_two_processes_end_where_one_does(tmp_path, script_env):
    env = script_env | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([sys.executable, __file__, tmp_path], env=env, start_new_session=True) as process:
        try:
            assert process.wait(240) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        failures = [f"{name}: {outcomes[name]}" for name in CHECKS if outcomes[name] != "passed"]
        assert not failures, "\n".join(failures)


if __name__ == "__main__":
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"):
        importlib.import_module(module)  # The two processes share these slow imports, as one is a fork of the other.
    child = os.fork()
    run_rank(0 if child else 1, Path(sys.argv[1]))
    if child:
        os.waitpid(child, 0)
    os._exit(0)  # gloo's threads now and then abort an interpreter that is shutting down.
