"""From labelled data to a trained model, in a run folder from which it can be resumed or used."""

from minidl.training.classifier import Classifier, open_run
from minidl.training.evaluation import Evaluation
from minidl.training.fitting import fit

__all__ = ["Classifier", "Evaluation", "fit", "open_run"]
