"""`steepest list`."""

from typing import Annotated

import typer

from steepest.errors import unknown


def list_names(
    what: Annotated[str | None, typer.Argument(help="optimizers or tasks; both by default.")] = None,
) -> None:
    """Show the built-in optimizers and tasks."""
    from steepest.contenders.catalog import GROUPS, OPTIMIZERS
    from steepest.tasks.catalog import TASKS

    groups = {name: "Every optimizer above" if name == "all" else " ".join(members) for name, members in GROUPS.items()}
    lists = {"optimizers": {name: entry.description for name, entry in OPTIMIZERS.items()} | groups, "tasks": TASKS}
    if what is not None and what not in lists:
        raise unknown("list", what, lists)
    for title in [what] if what else lists:
        print(f"{title.capitalize()}:")
        width = max(map(len, lists[title]))
        for name, description in lists[title].items():
            print(f"  {name:{width}}  {description}")
