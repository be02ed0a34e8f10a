"""Training on the device. The names in `__all__` are public; the sub-modules are internal."""

from dunnock.train.exchange import with_adapters, with_weights
from dunnock.train.fitting import Epoch, Metrics
from dunnock.train.heads import with_head
from dunnock.train.lora import LowRank
from dunnock.train.optimizers import SGD, Adam, AdamW
from dunnock.train.schedules import CosineDecay, ExponentialDecay, LinearDecay, StepDecay
from dunnock.train.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CosineDecay",
    "Epoch",
    "ExponentialDecay",
    "LinearDecay",
    "LowRank",
    "Metrics",
    "StepDecay",
    "Trainer",
    "with_adapters",
    "with_head",
    "with_weights",
]
