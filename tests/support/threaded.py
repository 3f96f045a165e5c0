"""An engine of several ranks in one process: a thread for each role, with real gloo links and a real watchdog."""

import queue
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import msgspec
from msgspec.structs import replace as changed

from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, TARGET, TRANSFER, ActorId
from outrider.engine.messages import Abort, Submit
from outrider.engine.metrics import render
from outrider.engine.requests.factory import RequestFactory
from outrider.engine.requests.merging import merge_outputs
from outrider.engine.requests.types import KVSource
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.startup.assembly import create_role
from outrider.engine.startup.resolve import resolve
from outrider.engine.supervision.board import Activity, StatusBoard
from outrider.engine.supervision.series import rank_counts, rank_series
from outrider.engine.supervision.watchdog import Watchdog
from outrider.engine.transfer.messages import Leased, PeerMessage
from tests.support.engines import read_metrics, tiny_options

EPOCH = 1
# In place of the side channel: each KV-transfer role's inbox, by its address.
SWITCHBOARD = {}
SYMMETRIC = {"all2all_backend": "symm_mem", "all_reduce_backend": "symm_mem"}


class Alarm(AssertionError):
    pass


def layout(tp=1, dp=1, ep=False, pp=1):
    stages = {"pipeline_parallel_size": pp} if pp > 1 else {}
    return {"tensor_parallel_size": tp, "data_parallel_size": dp, "enable_expert_parallel": ep, **stages}


def eplb(**keys):
    return {"enable_eplb": True, "eplb_config": keys}


class ThreadedEngine:
    def __init__(self, config, timeout_s):
        self.config, self.factory = config, RequestFactory(config)
        actor_ids = config.options.actor_ids
        self.mail = {address: queue.Queue() for address in (*actor_ids, "client")}
        self.roles = {
            actor_id: create_role(config, RoleContext(actor_id, partial(self._send, actor_id), StatusBoard()))
            for actor_id in actor_ids
        }
        self.outputs, self.headers, self.plans = defaultdict(list), [], []
        self.watchdog = Watchdog(config.layout, timeout_s, 120)
        self.is_stopping, self.leases = False, {}
        self.side_channels = [
            KVSource(uuid.uuid4().hex, "127.0.0.1", dp_rank) for dp_rank in range(config.layout.dp_size)
        ]
        for dp_rank, side in enumerate(self.side_channels):
            SWITCHBOARD[side.peer] = self.mail.get(ActorId(TRANSFER, dp_rank))

    def _send(self, sender, to, message):
        # As between actors. A numpy scalar, for one, cannot be encoded.
        message = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))
        if isinstance(message, PeerMessage):
            return SWITCHBOARD[to].put(changed(message, sender=self.side_channels[sender.dp_rank].peer))
        if isinstance(message, Leased):
            self.leases[message.request_id] = changed(self.side_channels[sender.dp_rank], lease_id=message.lease_id)
            return
        if to == ActorId(TARGET) and hasattr(message, "header"):
            self.headers.append(message.header)
            self.plans.append(message)
        self.mail[to].put(message)

    def host(self, role, epoch):
        try:
            role.start(epoch)
            role.board.show(Activity.RUNNING)
            while not self.is_stopping:
                role.board.count_tick()
                for message in self._receive(role.actor_id, 0.001 if role.tick() else role.idle_tick_s):
                    role.deliver(message)
        except Exception as error:
            role.board.show_failure(error)
        role.stop()

    def _receive(self, address, timeout_s):
        try:
            yield self.mail[address].get(timeout=timeout_s)
            while True:
                yield self.mail[address].get_nowait()
        except queue.Empty:
            return

    def submit(self, prompt, params, dp_rank, **changes):
        [request] = self.factory.make(prompt, params, 16)
        self.mail[ActorId(SCHEDULER, dp_rank)].put(Submit(EPOCH, changed(request, **changes), "client"))
        return request.request_id

    def abort(self, request_id, dp_rank):
        self.mail[ActorId(SCHEDULER, dp_rank)].put(Abort(EPOCH, request_id))

    def snapshots(self):
        return {actor_id: role.board.read() for actor_id, role in self.roles.items()}

    def run_until(self, condition):
        deadline_s = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline_s
            if finding := self.watchdog.check(self.snapshots(), time.monotonic()):
                raise Alarm(finding.summary)
            self.take_outputs()

    def take_outputs(self):
        for message in self._receive("client", 0.05):
            for output in message.outputs:
                self.outputs[output.request_id].append(output)

    def finish(self, ids):
        self.run_until(lambda: all(self.outputs[each] and self.outputs[each][-1].finish_reason for each in ids))
        return [merge_outputs(self.outputs[each]) for each in ids]

    def generate(self, prompts, params, dp_ranks=None):
        dp_ranks = dp_ranks or [index % self.config.layout.dp_size for index in range(len(prompts))]
        return self.finish([self.submit(*each) for each in zip(prompts, params, dp_ranks, strict=True)])

    def metrics(self):
        """Once every rank has ended every step, and every block is free."""
        ranks = range(self.config.layout.num_ranks)

        def read():
            families = [family for role in self.roles.values() for family in role.registry.collect()]
            counts = rank_counts(self.config.layout, self.snapshots())
            return read_metrics(render(families + rank_series(self.config.layout, counts)))

        def is_idle():
            values, size = read(), len(self.config.layout.ranks_of(0))
            has_ended = sum(values[f"rank_steps/{rank}"] for rank in ranks) == values["steps"] * size
            return has_ended and values["kv_cache_usage_perc"] == 0

        self.run_until(is_idle)
        return read()


@contextmanager
def threaded(model, *drafter, timeout_s=60, graph_sizes=(), num_blocks=200, **options):
    config = resolve(parse_options({"model": model, "device": "cpu", **tiny_options(*drafter, **options)}))
    engine = ThreadedEngine(replace(config, graph_sizes=graph_sizes), timeout_s)
    for role in engine.roles.values():
        role.load()
    with tempfile.TemporaryDirectory() as folder:
        epoch = Epoch(EPOCH, num_blocks, folder)
        threads = [
            threading.Thread(target=engine.host, args=(role, epoch), name=config.layout.name(actor_id), daemon=True)
            for actor_id, role in engine.roles.items()
        ]
        for thread in threads:
            thread.start()
        try:
            engine.run_until(lambda: min(each.activity for each in engine.snapshots().values()) == Activity.RUNNING)
            yield engine
        finally:
            engine.is_stopping = True
            for role in engine.roles.values():
                role.interrupt()
            for thread in threads:
                thread.join(30)
        assert not any(thread.is_alive() for thread in threads)


def ids_of(outputs):
    return [output.token_ids for output in outputs]
