"""The proposer for each kind of draft head."""

from ....models.heads.spec import AssistantSpec, BlockHeadSpec, HeadSpec
from .assistant import AssistantProposer
from .autoregressive import AutoregressiveProposer
from .block import BlockProposer
from .proposer import Proposer

PROPOSERS: dict[type[HeadSpec], type[Proposer]] = {
    HeadSpec: AutoregressiveProposer,
    AssistantSpec: AssistantProposer,
    BlockHeadSpec: BlockProposer,
}
