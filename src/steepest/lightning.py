"""For Lightning's `Trainer`, which knows nothing of an optimizer's modes."""

import sys
from typing import TYPE_CHECKING, Any

from steepest.contenders.recipe import has_modes

# Lightning has two names, and a Trainer takes only callbacks of its own.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer


class ScheduleFree(Callback):
    """Puts a schedule-free optimizer's averaged weights in the model whenever it is not training.

    So they are what is validated, tested, saved and left by `fit`: `Trainer(callbacks=[ScheduleFree()])`.
    """

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        _switch(trainer, training=True)

    def on_validation_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        _switch(trainer, training=False)

    on_test_start = on_predict_start = on_train_end = on_exception = on_validation_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Put the averaged weights in the checkpoint, which Lightning has already filled, perhaps in mid-epoch."""
        if _switch(trainer, training=False):
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            if "optimizer_states" in checkpoint:
                checkpoint["optimizer_states"] = list(map(trainer.strategy.optimizer_state, trainer.optimizers))


def _switch(trainer: Trainer, training: bool) -> bool:
    """Set the mode of each schedule-free optimizer, and return whether there is one."""
    optimizers: list[Any] = [optimizer for optimizer in trainer.optimizers if has_modes(optimizer)]
    for optimizer in optimizers:
        optimizer.train() if training else optimizer.eval()
    return bool(optimizers)
