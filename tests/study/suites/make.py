"""Makes RELEASE.zip. Run `python make.py RELEASE` in this folder with that release installed."""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import steepest


def findings(suite, release):
    """What the release said of a suite, and must go on saying."""
    verdicts = [suite.verdict, *(results.verdict for results in suite.values())]
    return {
        "verdicts": [[verdict.leader, verdict.winner, verdict.shortlist, verdict.regret] for verdict in verdicts],
        "summary": suite.summary.to_csv(float_format="%.6g", lineterminator=" "),
        "gaps": release != "0.1" and suite.gaps.to_csv(float_format="%.6g", lineterminator=" "),
    }


def make(release, top):
    import torch

    inputs = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
    tasks = {
        name: steepest.Task(lambda: torch.nn.Linear(4, 4), (inputs, targets), loss=loss, steps=8)
        for name, targets, loss in (
            ("a", inputs.argmax(1), torch.nn.CrossEntropyLoss()),
            ("b", inputs, torch.nn.L1Loss()),
        )
    }
    calls = {"grids": (tasks, {"repeats": 3, "trials": 2, "lr": (0.001, 0.1)})}
    if release != "0.1":
        calls["budgets"] = tasks, {"runs": 27}
        calls["axis"] = tasks["b"], {"runs": 27, "vary": {"steps": [4, 16]}}
        calls["log-scale"] = tasks, {"runs": 27, "scale": "log", "baseline": "sgd"}
    for name, (task, options) in calls.items():
        steepest.compare(task, ["adamw", "sgd", "lion"], out=top / name, workers=0, progress=False, **options)
        (top / f"{name}.json").write_text(json.dumps(findings(steepest.load(top / name), release)))


if __name__ == "__main__":
    with zipfile.ZipFile(f"{sys.argv[1]}.zip", "w", zipfile.ZIP_LZMA) as archive, tempfile.TemporaryDirectory() as top:
        make(sys.argv[1], Path(top))
        for pattern in "*.json", "*/suite.json", "*/*/study.db":
            for file in sorted(Path(top).glob(pattern)):
                archive.write(file, file.relative_to(top))
