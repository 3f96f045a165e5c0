"""Reconciles the verifier's open requests with those that each ingress says it awaits."""

from collections.abc import Mapping

from ..config.parallel import SCHEDULER
from ..messages import Abort, Heartbeat, HeartbeatReply
from ..role import Role

HEARTBEAT_PERIOD_S = 1.0
# Short, since a dead ingress's requests hold KV blocks. An ingress that was only slow resumes them.
CLIENT_TIMEOUT_S = 5.0


class ClientWatch:
    """A heartbeat comes through the scheduler, in order with its sender's other messages.

    So if only one side knows a request, a message was lost: a submit, an abort or the last output.
    """

    def __init__(self, verifier: Role, reply_addresses: Mapping[str, str]) -> None:
        """`reply_addresses` is a live view, by request id."""
        self._verifier, self._reply_addresses = verifier, reply_addresses
        self._heard_s: dict[str, float] = {}

    def note_alive(self, client: str) -> None:
        self._heard_s[client] = self._verifier.clock()

    def answer(self, heartbeat: Heartbeat) -> None:
        self.note_alive(heartbeat.reply_to)
        self._abort_all_but(heartbeat.reply_to, set(heartbeat.request_ids))
        unknown = [each for each in heartbeat.request_ids if each not in self._reply_addresses]
        self._verifier.send(
            heartbeat.reply_to, HeartbeatReply(heartbeat.epoch, self._verifier.actor_id.dp_rank, unknown)
        )

    def tick(self) -> None:
        oldest_s = self._verifier.clock() - CLIENT_TIMEOUT_S
        for client in [client for client, heard_s in self._heard_s.items() if heard_s < oldest_s]:
            del self._heard_s[client]
            self._abort_all_but(client, set())

    def _abort_all_but(self, client: str, wanted: set[str]) -> None:
        verifier = self._verifier
        for request_id, address in self._reply_addresses.items():
            if address == client and request_id not in wanted:
                verifier.send(verifier.group_peer(SCHEDULER), Abort(verifier.epoch, request_id))
