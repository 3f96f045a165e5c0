"""Starts a group of rows at once, then measures one server at a time."""

import json
import os
import shlex
import shutil
import time
from argparse import Namespace
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from http.client import HTTPException
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from outrider.deploy.cli.bench.clients import RequestFailed
from outrider.deploy.cli.bench.server import get

from .cells import CELLS, Load, Workload
from .launches import checkpoint_folder, prepare
from .report import speed_ratio
from .rows import ROWS
from .servers import Server, ServerFailed
from .turns import ask, take_turn

_FAILURES = (ServerFailed, RequestFailed, OSError, HTTPException, ValueError)


class _Pair(NamedTuple):
    servers: list[Server]
    workload: Workload


class Comparison:
    def __init__(self, args: Namespace) -> None:
        self._args, self._began_s = args, time.monotonic()
        self._triton_cache = Path(os.environ.get("TRITON_CACHE_DIR") or args.folder / "triton").resolve()
        self._pairs: dict[str, _Pair] = {}
        self.failures = 0
        for folder in (self._triton_cache, args.folder / "logs", args.output.parent):
            folder.mkdir(parents=True, exist_ok=True)

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    def _say(self, text: str) -> None:
        print(f"[{self._elapsed_s:4.0f} s] {text}", flush=True)

    def _record(self, kind: str, **fields: Any) -> None:
        with self._args.output.open("a") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def _fail(self, row: str, what: str, error: Exception, server: Server | None = None) -> None:
        self.failures += 1
        problem = f"{server.name} failed {what}: {error}" if server else f"failed {what}: {error!r}"
        self._record("failure", row=row, problem=problem)
        self._say(f"{row}: {problem}" + (f"\n{server.log_tail()}" if server else ""))

    def run(self) -> None:
        args = self._args
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        self._record("run", device=device, size=args.size, torch=torch.__version__, triton=version("triton"))
        for number, group in enumerate(args.groups):
            try:
                if self._elapsed_s < args.time_limit:
                    self._start(group)
                    self._measure()
            finally:
                self._stop(*self._pairs)
            if not args.keep_checkpoints:
                self._delete_checkpoints(group, [row for later in args.groups[number + 1 :] for row in later])
        self._say(f"done, with {self.failures} failures")

    def _delete_checkpoints(self, done: list[str], waiting: list[str]) -> None:
        needed = [shape for row in waiting for shape in ROWS[row].shapes]
        for shape in (shape for row in done for shape in ROWS[row].shapes if shape not in needed):
            shutil.rmtree(checkpoint_folder(shape, self._args), ignore_errors=True)

    def _stop(self, *rows: str) -> None:
        servers = [server for row in rows for server in self._pairs.pop(row).servers]
        with ThreadPoolExecutor(max(1, len(servers))) as pool:
            list(pool.map(Server.stop, servers))

    def _start(self, group: list[str]) -> None:
        """A row's servers start while the next row's checkpoint is written."""
        pool, starts = ThreadPoolExecutor(2 * len(group)), dict[Future[bool], str]()
        for row in group:
            try:
                launch = prepare(ROWS[row], self._args)
                self._say(f"{row}: starting")
                pair = self._pairs[row] = _Pair([], launch.workload)
                # vLLMs that share a cache could compile into one folder at once.
                caches = {"TRITON_CACHE_DIR": self._triton_cache, "VLLM_CACHE_ROOT": self._args.folder / "vllm" / row}
                for name in self._args.servers:
                    log = self._args.folder / "logs" / f"{row}-{name}.log"
                    pair.servers.append(
                        Server(name, launch.commands[name], {k: str(v) for k, v in caches.items()}, log)
                    )
                loads = launch.workload.warm_up()
                starts |= {pool.submit(self._warm_up, row, server, loads): row for server in pair.servers}
            except Exception as error:  # whatever it is, the other rows can still be measured
                self._fail(row, "to launch", error)
                self._stop(*self._pairs.keys() & {row})
        # The other server of a failed row could take minutes more.
        for start in as_completed(starts):
            if not start.result():
                self._stop(*self._pairs.keys() & {starts[start]})
        pool.shutdown()
        if torch.cuda.is_available():
            self._say(f"{torch.cuda.mem_get_info()[0] / 2**30:.1f} GiB of the GPU's memory is left")

    def _warm_up(self, row: str, server: Server, loads: list[Load]) -> bool:
        """Nothing is timed yet, so all servers do this at once."""
        began_s, release = self._elapsed_s, None
        try:
            with server.deadline(self._args.start_timeout):
                server.wait_until_healthy()
                start_s = self._elapsed_s - began_s
                token_ids = [each for load in loads for reply in ask(server.endpoint, load) for each in reply.token_ids]
        except _FAILURES as error:
            if row in self._pairs:
                self._fail(row, "to start", error, server)
            return False
        with suppress(OSError, ValueError, KeyError):
            release = json.loads(get(f"{server.endpoint.url}/version"))["version"]
        command = shlex.join(server.command)
        self._record("server", row=row, server=server.name, version=release, command=command, start_s=start_s)
        distinct = f"{len(set(token_ids))} of {len(token_ids)} tokens were distinct"
        self._say(f"{row}: {server.name} started in {start_s:.0f} s, and is warm; {distinct}")
        return True

    def _measure(self) -> None:
        """Round by round, so that a run that is cut short still has every cell."""
        args = self._args
        for number, row, cell in product(range(args.repeats), list(self._pairs), args.cells):
            if self._elapsed_s > args.time_limit:
                self._say("the time limit has passed")
                return
            if row in self._pairs and cell in self._pairs[row].workload.cells:
                is_reversed = (number + args.cells.index(cell)) % 2 == 1
                if self._compare(row, cell, number, is_reversed):
                    self._compare(row, cell, number, is_reversed)

    def _compare(self, row: str, cell: str, number: int, is_reversed: bool) -> bool:
        """Returns whether a server compiled a kernel meanwhile, which spoils its time."""
        servers, workload = self._pairs[row]
        load, kernels, turns = workload.load(cell), set(self._triton_cache.iterdir()), {}
        for server in servers[::-1] if is_reversed else servers:
            try:
                with server.deadline(self._args.cell_timeout):
                    turns[server.name] = take_turn(server.endpoint, load)
            except _FAILURES as error:
                self._fail(row, f"in cell {cell}", error, server)
                # A server that recovers from a crash would disturb the other rows.
                if not server.is_healthy():
                    self._stop(row)
                return False
        new = set(self._triton_cache.iterdir()) - kernels
        compiled, figure = bool(new), CELLS[cell].figure
        self._record("cell", row=row, cell=cell, round=number, compiled=compiled, turns=turns)
        notes = [f"{name} {turn[figure]:.5g}" for name, turn in turns.items()]
        notes += [f"ratio {speed_ratio(cell, turns):.2f}"] if len(turns) == 2 else []
        if compiled:
            notes.append(f"spoilt by a compile of {sorted({each.stem for one in new for each in one.glob('*.cubin')})}")
        self._say(f"{row}, {cell}, {figure}: {', '.join(notes)}")
        return compiled
