"""A GPT that predicts the next character of tinyshakespeare."""

from dataclasses import replace

from steepest.tasks.builtin.shakespeare import shakespeare_task
from steepest.tasks.task import Task


def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    if not small:
        whole = shakespeare_task(context=128, width=256, heads=4, depth=6)
        return replace(whole, epochs=None, steps=1200, batch_size=32, name="gpt")
    whole = shakespeare_task(context=32, width=32, heads=2, depth=2)
    val, test = (tuple(column[::stride] for column in split) for split, stride in ((whole.val, 8), (whole.test, 4)))
    return replace(whole, val=val, test=test, epochs=None, steps=400, batch_size=16, name="gpt")
