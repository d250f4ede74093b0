"""The scored positions of all test tasks as one table, with means and intervals over tasks."""

import numpy as np

from editbuild.evaluate.measure import Columns, Measured
from editbuild.scoring.intervals import ratio_interval
from editbuild.scoring.judge import Batch
from editbuild.traces.examples import On, Region


def labelled_columns(batch: Batch, measured: Measured, task_numbers: dict[str, int]) -> Columns:
    """A batch's measurements, with each position's task, its region, and the marks of its token and the next."""
    tasks, marks, next_marks = [], [], []
    for owner, position in zip(batch.owners, batch.positions):
        example = batch.examples[owner]
        tasks.append(task_numbers[example.task])
        marks.append(example.marks[position])
        next_marks.append(example.marks[position + 1] if position + 1 < len(example.marks) else 0)
    columns = dict(measured.columns)
    columns.update(region=batch.regions, task=np.array(tasks), mark=np.array(marks), next_mark=np.array(next_marks))
    for key, values in measured.gates.items():
        columns[key] = values[batch.nodes]
    return columns


class Positions:
    """Columns and row masks, each [positions]."""

    def __init__(self, parts: list[Columns], on: On) -> None:
        self._columns: Columns = {}
        for key in parts[0]:
            self._columns[key] = np.concatenate([part[key] for part in parts])
        self.on = on.covers(self["region"])
        self.off = ~self.on & (self["region"] != Region.EARLIER)
        self.calls = self["region"] == Region.CALL

    def __getitem__(self, key: str) -> np.ndarray:
        return self._columns[key]

    def ratio(self, top: np.ndarray, bottom: np.ndarray | float, rows: np.ndarray) -> tuple[float, list[float] | None]:
        """`sum(top) / sum(bottom)` over `rows`, or 0 if the bottom is, with its interval."""
        tops = np.bincount(self["task"], np.where(rows, top, 0))
        bottoms = np.bincount(self["task"], np.where(rows, bottom, 0))
        ratio, interval = ratio_interval(tops, bottoms)
        return ratio or 0.0, interval

    def mean(self, key: str, rows: np.ndarray) -> tuple[float, list[float] | None]:
        """The mean over `rows` of a column that cannot be negative, with its interval."""
        mean, interval = self.ratio(self[key], 1.0, rows)
        return mean, interval and [max(0.0, interval[0]), max(0.0, interval[1])]
