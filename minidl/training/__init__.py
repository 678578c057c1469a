"""From labelled data to a trained classifier, in a run folder from which it can be resumed or used."""

from minidl.training.classifier import Classifier, Evaluation, open_run
from minidl.training.fitting import fit

__all__ = ["Classifier", "Evaluation", "fit", "open_run"]
