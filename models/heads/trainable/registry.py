"""The trainable head of each method."""

from .dspark import TrainableDSpark
from .eagle3 import TrainableEagle3
from .head import TrainableHead

TRAINABLE_HEADS: dict[str, type[TrainableHead]] = {"dspark": TrainableDSpark, "eagle3": TrainableEagle3}
