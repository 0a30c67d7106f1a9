"""The compiled kernels: their arithmetic, threads and cache."""

import concurrent.futures
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from optim_catalog import (
    ELEMENTWISE,
    RULES,
    assert_close,
    assert_equal,
    forget_triton_kernels,
    make_params,
    needs_gpu,
    needs_triton,
    noise,
    on_path,
    train,
    trajectory,
)

from steepest import optim
from steepest.optim.engine import cpu, cuda, machine_code, threads
from steepest.optim.engine.program import program_for

LARGE = [(300, 500), (70001,), (5,)]
RECORDABLE = [name for name in ELEMENTWISE if name not in ("Eve", "ESGD", "ScheduleFreeAdamW")]


def program_of(name, sixteen_bit=False):
    optimizer = RULES[name](make_params())
    return program_for(optimizer.rule, optimizer.param_groups[0], list(optimizer.counters.values()), sixteen_bit)


VECTORISED = ["amsbound", "SCAdagrad", "aadam-revised", "RAdam", "ADOPT"]


def test_the_kernels_that_are_checked_for_vectorisation_have_every_operation_in_use():
    def operations(names):
        return {instruction.operation for name in names for instruction in program_of(name).instructions}

    assert operations(ELEMENTWISE) == operations(VECTORISED)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in VECTORISED), ("AdamW", torch.bfloat16)]
)
def test_cpu_kernels_are_vectorised_in_single_precision(name, dtype):
    code = str(machine_code.compile_module(cpu.kernel_source(program_of(name, dtype.itemsize == 2), dtype)))
    arithmetic = [line for line in code.splitlines() if any(f" {op} " in line for op in ("fmul", "fadd", "fdiv"))]
    assert any("x float>" in line for line in arithmetic)
    assert not any("double" in line for line in arithmetic)
    assert all("@llvm." in line for line in code.splitlines() if line.startswith("declare"))


def test_cpu_sums_are_vectorised():
    (program,) = [program for program in programs_of("MARS", torch.float32) if program.sums]
    assert program.sums
    assert "fadd reassoc <" in str(machine_code.compile_module(cpu.kernel_source(program, torch.float32)))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("name", ["Adam", "SCAdagrad"])
def test_results_do_not_depend_on_the_thread_count(name, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", None)
        monkeypatch.setattr(threads, "_PYTHON_GRAIN", 1000)
    results = []
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        results.append(steps_on_noise(name))
        assert torch.get_num_threads() == count
    assert_equal(results[1:], results[:1] * 2)


def steps_on_noise(name, params=None):
    params = params or make_params(LARGE)
    optimizer = RULES[name](params)
    for step in range(3):
        for param in params:
            param.grad = noise(param.shape, step)
        optimizer.step()
    return params


def test_optimizers_step_from_several_python_threads():
    torch.set_num_threads(2)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_equal(list(pool.map(steps_on_noise, ["Adam"] * 3)), [steps_on_noise("Adam")] * 3)


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_steps_shared_parameters():
    torch.set_num_threads(2)
    param = torch.zeros(200_000).share_memory_()
    param.grad = torch.ones_like(param)
    optimizer = optim.SGD([param], lr=1)
    optimizer.step()
    child = multiprocessing.get_context("fork").Process(target=optimizer.step)
    child.start()
    child.join(30)
    child.kill()
    assert (param == -2).all()


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_compiles_can_load_kernels():
    started = threading.Event()

    def compile_slowly():
        with machine_code._lock:
            started.set()
            time.sleep(0.2)

    source = cpu.kernel_source(program_of("SGD"), torch.float32)
    threading.Thread(target=compile_slowly).start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=machine_code.load.__wrapped__, args=[source])
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_without_openmp_steps_go_on_after_the_main_thread_has_ended(script_env):
    script = """
import atexit, threading, torch
from steepest.optim import SGD
from steepest.optim.engine import threads
threads._openmp = None
p = torch.zeros(1 << 21)
p.grad = torch.ones_like(p)
optimizer = SGD([p], lr=1)

def step():
    torch.set_num_threads(2)
    optimizer.step()
    print(p.min().item(), p.max().item())

step()
threading.Thread(target=lambda: (threading.main_thread().join(), step())).start()
atexit.register(step)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=script_env, text=True, timeout=120)
    assert output.splitlines() == ["-1.0 -1.0", "-2.0 -2.0", "-3.0 -3.0"]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="no signals for a thread")
def test_ctrl_c_waits_for_the_threads_that_are_still_writing():
    started, finished = threading.Event(), threading.Event()

    def kernel(_):
        if threading.current_thread() is threading.main_thread():
            started.wait()
        elif not started.is_set():
            started.set()
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            finished.set()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads._run_on_python_threads(machine_code.NativeFunction(kernel, 0, None), [], 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished.is_set()


@pytest.mark.skipif(not machine_code.IS_X86, reason="only x86 is slow on subnormals")
def test_dead_moments_reach_zero_and_every_thread_keeps_its_mode():
    torch.set_num_threads(2)
    param = torch.zeros(200_000)
    param.grad = torch.full_like(param, 1e-35)
    optimizer = optim.SGD([param], momentum=0.9)
    optimizer.step()
    param.grad.zero_()
    for _ in range(80):
        optimizer.step()
    assert not optimizer.state[param]["momentum_buffer"].any()
    assert (torch.full_like(param, 1e-30) * 1e-10).all()
    try:
        torch.set_flush_denormal(True)
        optimizer.step()
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a function that runs a kernel as a new process would, giving how many were compiled."""
    monkeypatch.setenv("STEEPEST_CACHE", str(tmp_path))
    compiled = []
    compile_module = machine_code.compile_module
    monkeypatch.setattr(machine_code, "compile_module", lambda text: compiled.append(text) or compile_module(text))

    def run():
        compiled.clear()
        cpu._kernel.cache_clear()
        machine_code.load.cache_clear()
        assert_close(trajectory(optim.SGD), trajectory(torch.optim.SGD))
        return len(compiled)

    return run


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: data[:-1] + b"\xff"])
def test_a_damaged_cache_is_rebuilt(cache, damage):
    assert [cache(), cache()] == [1, 0]
    (file,) = machine_code.cache_folder().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [cache(), cache()] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    machine_code.cache_folder().write_text("a file in the folder's place, which stops even root")
    assert [cache(), cache()] == [1, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_processes_race_for_a_cold_cache_and_a_warm_start_is_light(tmp_path, script_env):
    script = """
import multiprocessing, sys, torch
from steepest.optim import Adam

def step():
    p = torch.zeros(3)
    p.grad = torch.ones(3)
    optimizer = Adam([p], lr=1, eps=0)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    assert round(p.sum().item(), 4) == -3

racers = [multiprocessing.get_context("fork").Process(target=step) for _ in range(2)]
for racer in racers:
    racer.start()
for racer in racers:
    racer.join()
step()
print(*(racer.exitcode for racer in racers), "numba" in sys.modules, "torch._dynamo" in sys.modules)
"""
    env = script_env | {"STEEPEST_CACHE": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=120)
    assert output.split() == ["0", "0", "False", "False"]
    assert len(list((tmp_path / "kernels").iterdir())) == 1


def programs_of(name, dtype):
    """Those of a rule's first two steps."""
    params = make_params([(4, 4), (3,)], dtype)
    with mock.patch.object(cpu, "_kernel", side_effect=cpu._kernel) as kernel:
        train(RULES[name](params), params, 2)
    programs = [call.args[0] for call in kernel.call_args_list]
    assert programs
    return dict.fromkeys(programs)


# Between them they use every operation, sums, and numbers for each tensor. The interpreter runs all the others.
@needs_triton
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "fp32") for name in ("amsbound", "SCAdagrad", "Lion", "Muon", "Prodigy", "Adafactor", "cautious")),
        ("LAMB", "bf16"),
        ("AdamW", "fp16"),
    ],
)
def test_triton_kernels_compile_for_sm90_with_vector_loads(name, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    stored = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    forget_triton_kernels()
    for program in programs_of(name, stored):
        signature = {"owners": "*i32", "table": "*i64", "count": "i32"} | ({"parts": "*fp32"} if program.sums else {})
        signature |= {f"n{k}": "fp32" for k in range(program.coefficients)} | {"ALIGNED": "constexpr"}
        kernel = triton.compiler.ASTSource(cuda._kernel(program, stored), signature, {"ALIGNED": True})
        ptx = triton.compile(kernel, target=GPUTarget("cuda", 90, 32), options=cuda.OPTIONS).asm["ptx"]
        assert "ld.global.v4" in ptx
        assert ("st.global.v4" in ptx) == bool(program.results)
        assert ".f64" not in ptx


@needs_triton
def test_tritons_tables_are_uploaded_once_for_each_change_of_stream(monkeypatch):
    uploads, upload = [], cuda.TritonLauncher._upload
    monkeypatch.setattr(cuda.TritonLauncher, "_upload", lambda *args: uploads.append(stream) or upload(*args))
    monkeypatch.setattr(cuda, "_current_stream", lambda _: stream)
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    with on_path("triton"):
        optimizer = optim.SGD([param], lr=1)
        for stream in (0, 0, 7, 7):  # noqa: B007
            optimizer.step()
    assert uploads == [0, 0, 7, 7]  # two tables each
    assert (param == -4).all()


@needs_triton
def test_where_triton_cannot_run_the_tensor_path_serves(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    with on_path("triton"), monkeypatch.context() as patch:
        patch.setattr(cuda.TritonLauncher, "usable", True)
        patch.setattr(cuda, "_kernel", fail)
        with pytest.warns(UserWarning, match="C compiler") as caught:
            result = trajectory(optim.Adam)
    assert len(caught) == 1
    assert_equal(result, trajectory(optim.Adam, foreach=True))


@pytest.mark.parametrize("name", RECORDABLE)
def test_capturable_steps_follow_the_rule_without_reading_a_tensor(name, float64, monkeypatch):
    params = make_params()
    optimizer = RULES[name](params, lr=torch.tensor(0.01), capturable=True)
    train(optimizer, params, 1)
    with monkeypatch.context() as patch:
        for reading in ("__float__", "__bool__", "item"):
            patch.setattr(torch.Tensor, reading, None)
        result = train(optimizer, params, 7, start=1)
    assert_close(result, trajectory(RULES[name], 8, lr=0.01), 1e-10)


@needs_gpu
@pytest.mark.parametrize("name", RECORDABLE)
def test_a_cuda_graph_replays_the_step(name):
    with on_path("cuda"):
        params, eager = make_params(), make_params()
    for param in params + eager:
        param.grad = torch.ones_like(param)
    captured, reference = RULES[name](params, capturable=True), RULES[name](eager)
    captured.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    reference.step()
    for _ in range(3):
        graph.replay()
        reference.step()
    assert_close(params, eager, 1e-4)
