"""Watch a study in TensorBoard. Run `python examples/tensorboard_callback.py`, and `tensorboard --logdir boards`."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

import steepest


def to_tensorboard(folder):
    """A callback that gives each run a folder with its curves, settings and scores, as soon as it ends."""

    def log(run):
        outcome, curves = run.outcome, run.outcome.curves
        name = f"{run.stage}-{run.repeat}-{run.trial}"
        with SummaryWriter(Path(folder, run.optimizer, name)) as writer:
            for step, loss in zip(curves.train_steps, curves.train_loss, strict=True):
                writer.add_scalar("curves/training loss", loss, step)
            for step, score in zip(curves.held_out_steps, curves.held_out_metric, strict=True):
                writer.add_scalar("curves/held-out score", score, step)
            # TensorBoard's table of settings takes only numbers and text. A diverged run has no scores.
            settings = {k: v if isinstance(v, int | float) else str(v) for k, v in run.hyperparameters.items()}
            settings |= {"optimizer": run.optimizer, "stage": run.stage, "status": outcome.status}
            scores = {"scores/val": outcome.val, "scores/test": outcome.test}
            writer.add_hparams(settings, {k: v for k, v in scores.items() if v is not None}, run_name=".")

    return log


if __name__ == "__main__":
    print(steepest.compare("digits", ["adamw", "muon"], runs=20, callbacks=[to_tensorboard("boards")]))
