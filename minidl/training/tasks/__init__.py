"""What a model can be trained to do. Each task has its own targets, loss, metrics and answers."""

from minidl.data.dataset import Samples
from minidl.training.tasks.base import Loss, Task
from minidl.training.tasks.classification import Classification
from minidl.training.tasks.custom import Custom
from minidl.training.tasks.multilabel import Multilabel
from minidl.training.tasks.regression import Regression
from minidl.training.tasks.segmentation import Segmentation

__all__ = ["AnyTask", "Classification", "Custom", "Loss", "Task", "task_for"]

AnyTask = Classification | Regression | Multilabel | Segmentation | Custom


def task_for(training: Samples, own_loss: bool) -> AnyTask:
    """Return the samples' task, with whatever it learns from their labels. A user's own loss gets them unchanged."""
    kinds: tuple[type[AnyTask], ...] = AnyTask.__args__
    return next(kind for kind in kinds if kind.__struct_config__.tag == training.task).fitted(training, own_loss)
