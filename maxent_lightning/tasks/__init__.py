"""Generated tasks whose prompts have several right answers, all of them known."""

from maxent_lightning.tasks.problem import Verdict
from maxent_lightning.tasks.registry import TASKS, is_task_record, judge, make_task

__all__ = ["TASKS", "Verdict", "is_task_record", "judge", "make_task"]
