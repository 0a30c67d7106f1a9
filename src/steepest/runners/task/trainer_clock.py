"""A Lightning module asks its Trainer how far training has come. In our loop, the loop answers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def answering(step: Callable[[], int], epoch: Callable[[], int]) -> Iterator[None]:
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    with ExitStack() as undo:
        for kind in (package.LightningModule for package in packages if package is not None):
            for name, answer in ("global_step", step), ("current_epoch", epoch):
                undo.callback(setattr, kind, name, getattr(kind, name))
                setattr(kind, name, property(lambda _, answer=answer: answer()))  # type: ignore[misc]
        yield
