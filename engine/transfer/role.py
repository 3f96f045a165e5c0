"""The KV-transfer role: handshakes, leases and deadlines with other engines. It touches no tensor."""

from ..config.engine_config import EngineConfig
from ..config.parallel import DRAFT
from ..messages import DrafterLost, Message
from ..metrics import TransferMetrics
from ..role import Epoch, Role, RoleContext
from .fetches import Fetches
from .leases import Leases
from .messages import AbandonFetch, Fenced, KeepLease, Lease, PeerGone, PeerMessage, PullBlocks, ReadEnded
from .protocol import LeaseReply, LeaseRequest


class TransferRole(Role):
    idle_tick_s = 0.05

    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        super().__init__(config, context)
        self._metrics = TransferMetrics(config, context.actor_id.dp_rank, self.registry)

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        self._workers = self.config.layout.ranks_of(self.actor_id.dp_rank)
        if self.config.draft:
            self._workers.append(self.group_peer(DRAFT))
        self._leases = Leases(self, self._workers, self._metrics)
        self._fetches = Fetches(self, self._workers, self._metrics)

    def receive(self, message: Message) -> None:
        match message:
            case PeerMessage(body=LeaseRequest() as ask):
                self._leases.handle(message.sender, ask)
            case PeerMessage(body=LeaseReply() as answer):
                self._fetches.note_reply(answer)
            case PeerGone():
                self._fetches.note_gone(message.peer)
            case Lease():
                self._leases.add(message)
            case Fenced():
                self._leases.note_fence(message)
            case KeepLease():
                self._fetches.want(message)
            case PullBlocks():
                self._fetches.pull(message)
            case AbandonFetch():
                self._fetches.abandon(message.request_id)
            case ReadEnded():
                self._fetches.note_read(message)
            case DrafterLost() if self.group_peer(DRAFT) in self._workers:
                self._workers.remove(self.group_peer(DRAFT))
                self._fetches.note_loss(self.group_peer(DRAFT))

    def tick(self) -> bool:
        self._leases.tick()
        self._fetches.tick()
        return False
