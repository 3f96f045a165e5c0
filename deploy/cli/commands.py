"""The commands of `outrider`, each with the schemas that its flags are made from."""

from typing import NamedTuple

from pydantic.fields import FieldInfo

from ...engine.config.options import Options
from ...engine.config.validation.schema import Schema
from ..api.server.settings import ListenSettings
from .bench.settings import BenchSettings
from .capture.settings import CaptureSettings
from .check.settings import CheckSettings
from .soak.settings import SoakSettings
from .train.settings import TrainSettings


class Command(NamedTuple):
    summary: str
    schemas: tuple[type[Schema], ...]

    @property
    def fields(self) -> dict[str, FieldInfo]:
        return {field.alias or name: field for schema in self.schemas for name, field in schema.model_fields.items()}

    @property
    def arguments(self) -> list[str]:
        """The fields without a default."""
        return [name for name, field in self.fields.items() if field.is_required()]

    @property
    def is_a_launch(self) -> bool:
        """Whether it takes the line of `vllm serve`, with `--model` and `--config`."""
        return ListenSettings in self.schemas


COMMANDS = {
    "serve": Command("serve a model on this machine", (Options, ListenSettings)),
    "check": Command("try the flags of serve on a model's config alone", (Options, ListenSettings, CheckSettings)),
    "bench": Command("compare drafters, or running servers, on a file of prompts", (Options, BenchSettings)),
    "capture": Command("save a model's hidden states for a file of prompts", (Options, CaptureSettings)),
    "train": Command("train a draft head on a model's answers to a file of prompts", (Options, TrainSettings)),
    "soak": Command("check a running server under mixed traffic and faults", (SoakSettings,)),
}
SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "asc": "api_server_count",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "n": "nnodes",
    "r": "node_rank",
    "q": "quantization",
    "O": "optimization_level",
    "h": "help",
    "v": "version",
}
