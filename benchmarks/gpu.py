"""Prints every GPU row, on random data.

python benchmarks/gpu.py [studies] [steps] [launches]

`launches` needs no GPU: it counts what a step asks of the device, on tensors that have shapes and no values.
"""

import argparse
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from gpu_studies import studies
from optimizers import time_steps
from optimizers_field import CYCLE, FACTORING, RULES, WHOLE_TENSOR, ours, rivals, shapes_for
from torch.utils._python_dispatch import TorchDispatchMode

from steepest import optim
from steepest.optim.engine import batches, bundles, cuda, graphs

ELEMENTWISE = ("adamw", "momentum", "nadam", "lion")
STEP_ROWS = {
    "cnn": (*ELEMENTWISE, *WHOLE_TENSOR),
    "gpt-mini": (*ELEMENTWISE, *WHOLE_TENSOR),
    "gpt2": (*ELEMENTWISE, *(rule for rule in WHOLE_TENSOR if rule not in FACTORING)),
}


def steps():
    """Milliseconds for an optimizer's step, and its speed-up over the fastest rival."""
    options = SimpleNamespace(device="cuda", alone=False, seconds=0.2)
    for size, rules in STEP_ROWS.items():
        for rule in rules:
            yield f"{size} {rule}", time_steps(rule, size, options)
            name, settings = RULES[rule]
            if getattr(optim, name).multiplies_matrices:
                with mock.patch.dict(RULES, {rule: (name, settings | {"graph": True})}):
                    row = time_steps(rule, size, options)
                yield f"{size} {rule} graph", row | {"graphs allowed": graphs.StackGraph.usable}
            torch.cuda.empty_cache()


class Launches(TorchDispatchMode):
    """Counts each fused kernel and each tensor operation as one launch, though some operations take several."""

    count = recorded = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        on_host = isinstance(result, torch.Tensor | float | int) and not getattr(result, "is_meta", False)
        self.count += not (on_host or operation.is_view or any(word in str(operation) for word in ("empty", "_view")))
        return result

    def launcher(self):
        launches = self

        class Launcher(cuda.TritonLauncher):
            usable = True

            def __call__(self, addresses, coefficients):
                sums = len(self._program.sums)
                launches.count += 1 + bool(sums)  # the blocks' parts of a sum are added by a second kernel
                return torch.empty(sums, self._count, device="meta")

        return Launcher

    def on_stacks(self, run=bundles.Bundle.on_stacks):
        def counted(bundle, *args):
            before = self.count
            run(bundle, *args)
            if bundle._captures is not None:
                self.recorded += self.count - before - 1

        return counted


def count_launches(build, shapes):
    """The mean over a cycle of steps: plainly, and with each graph as one."""
    params = [torch.empty(shape, device="meta") for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = build(params)
    with (
        Launches() as launches,
        mock.patch.dict(batches.LAUNCHERS, meta=launches.launcher()),
        mock.patch.object(bundles.Bundle, "on_stacks", launches.on_stacks()),
    ):
        for _ in range(2):
            launches.count = launches.recorded = 0
            for _ in range(CYCLE):
                optimizer.step()
    return launches.count / CYCLE, (launches.count - launches.recorded) / CYCLE


def launches():
    """Launches for a step."""
    for size in ("cnn", "gpt-mini"):
        for rule in ("adamw", *WHOLE_TENSOR):
            plain, graphed = count_launches(ours(rule), shapes_for(rule, size))
            row = {"steepest": plain, "with graphs": graphed}
            if rule == "muon":
                row["torch"] = count_launches(rivals(rule)["torch"], shapes_for(rule, size))[0]
            yield f"{size} {rule}", row


# A table is a function that yields (a row's name, {column: number}). Its docstring is its title.
TABLES = {"studies": studies, "steps": steps, "launches": launches}
WITHOUT_GPU = ["launches"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="table", help=f"of {', '.join(TABLES)}; by default all")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := set(names) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}")
    present = torch.cuda.is_available()
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if present else 'no GPU'}")
    for name in names:
        if not present and name not in WITHOUT_GPU:
            print(f"{name}: not run, as it needs a GPU", file=sys.stderr)
            continue
        print(TABLES[name].__doc__)
        for label, row in TABLES[name]():
            print(f"  {label:20}", " | ".join(f"{column} {value:.4g}" for column, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
