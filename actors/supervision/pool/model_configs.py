"""The resolved config of each host, since paths can differ. All replicas of a launch agree on the rest."""

import asyncio
import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

from ray.experimental import internal_kv

from ....engine.config.commits import Commits
from ....engine.config.engine_config import EngineConfig
from ....engine.config.options import AUTO_LEN, Options

logger = logging.getLogger("ray.serve")


class ModelConfigs:
    def __init__(self, options: Options, launch_id: str) -> None:
        self.by_node: dict[str, EngineConfig] = {}
        self._options, self._launch_id = options, launch_id
        self._commits: Commits | None = None

    async def resolve(self, ranks: Mapping[str, Any], leader_node: str, leader: Any) -> None:
        """Fetches the model's files to each host that lacks them. `ranks` has a rank's actor for each host."""
        unread = {node: actor for node, actor in ranks.items() if node not in self.by_node}
        if self._commits is None:
            self._commits = await self._agree_on_commits(leader)
        calls = (actor.resolve.remote(self._options, self._commits) for actor in unread.values())
        configs = await asyncio.gather(*calls)
        if configs and self._options.max_model_len == AUTO_LEN:
            max_len = await self._agree_on("max_model_len", min(config.max_model_len for config in configs))
            configs = [config.with_max_len(max_len) for config in configs]
        if configs and configs[0].target.spec.recurrent:
            count = await self._agree_on("max_num_seqs", min(config.default_num_seqs for config in configs))
            configs = [config.with_default_num_seqs(count) for config in configs]
        self.by_node |= zip(unread, configs, strict=True)
        if self._options.training:
            # Only the trainer's host need see the folder of heads.
            first = self.by_node[leader_node]
            shared: dict[str, Any] = {name: getattr(first, name) for name in ("head", "training", "pp_partition")}
            self.by_node = {node: dataclasses.replace(each, **shared) for node, each in self.by_node.items()}

    async def _agree_on(self, limit: str, own: int) -> int:
        """The limit depends on a GPU's size, and hosts may differ. A launch's first replica sets it for the others."""
        key = f"outrider/{limit}/{self._launch_id}"
        await asyncio.to_thread(internal_kv._internal_kv_put, key, str(own), overwrite=False)
        return int(await asyncio.to_thread(internal_kv._internal_kv_get, key))

    async def _agree_on_commits(self, rank: Any) -> Commits:
        """The first replica of a launch asks the Hub, and Ray's GCS keeps the answer for the others."""
        key = f"outrider/commits/{self._launch_id}"
        if not await asyncio.to_thread(internal_kv._internal_kv_exists, key):
            found = await rank.find_commits.remote(self._options)
            await asyncio.to_thread(internal_kv._internal_kv_put, key, json.dumps(found), overwrite=False)
        commits = Commits(*json.loads(await asyncio.to_thread(internal_kv._internal_kv_get, key)))
        if any(commits):
            logger.info("From the Hub: %s.", commits.describe())
        return commits
