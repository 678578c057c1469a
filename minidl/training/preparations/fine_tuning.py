"""Fine-tuning a pretrained network: its new head first, and then gently the rest, which is its body.

A head that is still random sends gradients that undo what the body has learnt, and small batches spoil the statistics
of its batch norms. So the body waits, and those statistics never change.
"""

import math
from typing import Any

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers import BatchNorm, Layer
from minidl.models.backbone import head_of
from minidl.optim import OneCycle

BODY_SHARE = 0.01  # The body's rate is this share of the head's.
HEAD_STEPS = 60  # In so many steps a head learns most of what it can.
LARGEST_HEAD_SHARE = 0.6  # The head trains alone for at most this share of the epochs.


def applies_to(model: Layer) -> bool:
    """Return whether the model is pretrained, and its user has not already chosen what trains by freezing the rest."""
    pretrained = getattr(model, "input_statistics", None) and head_of(model) is not None
    return bool(pretrained) and not any(layer._frozen for _, layer in model._named_layers())


def head_epochs(epochs: int, steps_per_epoch: int) -> int:
    """Return for how many epochs the head trains alone.

    A small set spends most of its epochs so, as it has little to teach the body. A large one spends one.
    """
    return min(math.ceil(HEAD_STEPS / steps_per_epoch), math.floor(LARGEST_HEAD_SHARE * epochs))


def groups(model: Layer, body_lr: float, head_steps: int, steps: int) -> list[dict[str, Any]]:
    """Return an optimiser's groups: the head, and the body with a cycle of its own, which begins after `head_steps`."""
    gentle = OneCycle(body_lr, max(steps - head_steps, 1))

    def body_rate(step: Tensor) -> Tensor:
        rate: Tensor = gentle(ops.maximum(step - head_steps, 0))
        return rate

    head = _head(model.unfreeze()).parameters()
    in_head = set(head)
    return [{"params": head}, {"params": [v for v in model.parameters() if v not in in_head], "lr": body_rate}]


def choose_what_trains(model: Layer, head_only: bool) -> None:
    if head_only:
        _head(model.freeze()).unfreeze()
        return
    in_head = {id(layer) for _, layer in _head(model)._named_layers()}
    for _, layer in model.unfreeze()._named_layers():
        if isinstance(layer, BatchNorm) and id(layer) not in in_head:
            layer.eval()


def _head(model: Layer) -> Layer:
    head = head_of(model)
    assert head is not None
    return head
