import pytest

import steepest


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Judge a table of losses, given as text or as rows."""
    monkeypatch.chdir(tmp_path)

    def judge(table, encoding="utf-8", **options):
        text = table if isinstance(table, str) else "\n".join(",".join(map(str, row)) for row in table)
        (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
        return steepest.judge("runs.csv", **{"score": "val_loss", "higher_is_better": False} | options)

    return judge


@pytest.fixture
def scores():
    """The scores that each optimizer was judged by."""
    return lambda results: {
        name: [round(score, 12) for score in each.scores.values()]
        for name, each in results.study.summary.findings.items()
        if each.scores
    }


@pytest.fixture
def words():
    """What is printed, on one line."""
    return lambda results: " ".join(str(results).split())
