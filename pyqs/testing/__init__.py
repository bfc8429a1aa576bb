"""Test runs, for users' own test suites: a definition, its tasks and its hooks in this process, with no network."""

from pyqs.testing.counting import Count
from pyqs.testing.report import Report
from pyqs.testing.runs import RunFailed, count_tasks, run_definition, run_task

__all__ = ["Count", "Report", "RunFailed", "count_tasks", "run_definition", "run_task"]
