from pathlib import Path
from runpy import run_path

import pytest


def test_the_example_logs_each_run_to_tensorboard(study, small_task, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugins.hparams import metadata

    example = run_path(str(Path(__file__).parents[2] / "examples" / "tensorboard_callback.py"))
    callback = example["to_tensorboard"](tmp_path / "boards")
    results = study(small_task(), ["adam", "sgd"], repeats=None, trials=None, runs=16, callbacks=[callback])
    runs = results.study.runs
    assert len(list(tmp_path.glob("boards/*/*"))) == len(runs) > 10
    for run in runs:
        folder = tmp_path / "boards" / run.optimizer / f"{run.stage}-{run.repeat}-{run.trial}"
        board = events.EventAccumulator(str(folder)).Reload()
        losses = board.Scalars("curves/training loss")
        assert [each.step for each in losses] == run.outcome.curves.train_steps
        assert [each.value for each in losses] == pytest.approx(run.outcome.curves.train_loss)
        if run.outcome.test is not None:
            assert board.Scalars("scores/test")[0].value == pytest.approx(run.outcome.test)
        start = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        settings = metadata.parse_session_start_info_plugin_data(start).hparams
        assert settings["lr"].number_value == run.hyperparameters["lr"]
