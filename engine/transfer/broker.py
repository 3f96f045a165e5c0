"""The KV-transfer role: all that a group agrees with other engines. It touches no tensor."""

from ..config.resolved import EngineConfig
from ..layout import DRAFT
from ..messages import DraftsOff, Message
from ..metrics import TransferMetrics
from ..role import Epoch, Post, Role
from .fetches import Fetches
from .leases import Leases
from .orders import Abandon, Fenced, Lease, Letter, PeerGone, Pull, ReadEnded, Want
from .protocol import Answer, Ask


class Broker(Role):
    idle_tick_s = 0.05

    def __init__(self, config: EngineConfig, post: Post) -> None:
        super().__init__(config, post)
        self._metrics = TransferMetrics(config, post.seat.group, self.registry)

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._holders = self.config.layout.ranks_of(self.seat.group) + [self.colleague(DRAFT)] * bool(self.config.draft)
        self._leases = Leases(self, self._holders, self._metrics)
        self._fetches = Fetches(self, self._holders, self._metrics)

    def receive(self, message: Message) -> None:
        match message:
            case Letter(body=Ask() as ask):
                self._leases.answer(message.sender, ask)
            case Letter(body=Answer() as answer):
                self._fetches.note_answer(answer)
            case PeerGone():
                self._fetches.note_gone(message.peer)
            case Lease():
                self._leases.add(message)
            case Fenced():
                self._leases.note_fence(message)
            case Want():
                self._fetches.want(message)
            case Pull():
                self._fetches.pull(message)
            case Abandon():
                self._fetches.abandon(message.request_id)
            case ReadEnded():
                self._fetches.note_read(message)
            case DraftsOff() if self.colleague(DRAFT) in self._holders:
                self._holders.remove(self.colleague(DRAFT))
                self._fetches.note_loss(self.colleague(DRAFT))

    def tick(self) -> bool:
        self._leases.tick()
        self._fetches.tick()
        return False
