"""What holds for every kind of task."""

import re
from pathlib import Path

import pulmo_ray
from pulmo_ray.tasks.registry import TASKS


def test_no_code_outside_the_tasks_tells_them_apart():
    names = "|".join(kind.record.__name__ for kind in TASKS.values())
    branch = re.compile(
        rf"isinstance\([^)]*\b({names})\b|[=!]= \"({'|'.join(TASKS)})\"|if (not )?[\w.]*(task|card|found)\.classes\b"
    )
    sources = [path for path in Path(pulmo_ray.__file__).parent.rglob("*.py") if path.parent.name != "tasks"]
    assert [path.name for path in sources if branch.search(path.read_text())] == []
