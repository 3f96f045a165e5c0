"""The options that set the parallel layout."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from .parallel import USUAL_GPUS_PER_HOST, ParallelLayout
from .validation.schema import FieldError, FromJson, OptionSchema


def _split_at_commas(given: Any) -> Any:
    """vLLM's VLLM_PP_LAYER_PARTITION has that form."""
    words = given if isinstance(given, list | tuple) else [given]
    return [part for word in words for part in re.findall(r"[^][,\s]+", str(word))]


class EplbOptions(OptionSchema):
    window_size: PositiveInt = 1000
    step_interval: PositiveInt = 3000
    num_redundant_experts: NonNegativeInt = 0
    rebalance: bool = True
    log_balancedness: bool = False


class ParallelOptions(OptionSchema):
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="ranks that share each layer")
    gpus_per_host: PositiveInt = Field(USUAL_GPUS_PER_HOST, description="a TP group with more ranks may span hosts")
    pipeline_parallel_size: int = Field(
        1, ge=1, le=64, description="stages of those ranks, each with some of the layers"
    )
    pp_layer_partition: Annotated[list[PositiveInt], BeforeValidator(_split_at_commas)] = Field(
        [], description="the layers of each stage, such as 41,37 (default: so that the stages take equally long)"
    )
    data_parallel_size: int = Field(1, ge=1, le=256, description="groups of those ranks, each with its own requests")
    enable_expert_parallel: bool = Field(False, description="spread the experts over all ranks")
    enable_eplb: bool = Field(False, description="move and duplicate experts, so that the ranks' loads stay even")
    eplb_config: Annotated[EplbOptions, FromJson] = Field(
        EplbOptions(), description="JSON: how often the experts move, and the number of redundant ones"
    )
    enable_elastic_ep: bool = Field(False, description="let the number of DP groups change while serving")
    elastic_ep_max_dp_size: int | None = Field(
        None, ge=2, le=256, description="the most that it may become (default: data_parallel_size)"
    )
    all2all_backend: Literal["allgather_reducescatter", "symm_mem"] = Field(
        "allgather_reducescatter", description="how rows reach their experts under DP+EP; symm_mem is for one host"
    )
    all_reduce_backend: Literal["auto", "symm_mem"] = Field(
        "auto", description="how TP ranks sum their parts; auto is NCCL on GPUs and gloo on CPUs"
    )
    max_prefill_step_ms: float = Field(
        100.0, gt=0, description="under DP+EP, the time that prefill may add to a step in which any request decodes"
    )

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.all_reduce_backend == "symm_mem" and self.layout.tp_spans_hosts:
            raise FieldError(
                "all_reduce_backend",
                "'symm_mem' needs a TP group on one host, but tensor_parallel_size is above gpus_per_host. "
                "Remove it, or raise gpus_per_host.",
            )
        if len(self.pp_layer_partition) not in (0, size := self.pipeline_parallel_size):
            raise FieldError(
                "pp_layer_partition", f"needs one number for each stage. pipeline_parallel_size is {size}."
            )
        return self

    @model_validator(mode="after")
    def _check_eplb(self) -> Self:
        if self.enable_eplb and not self.enable_expert_parallel:
            raise FieldError("enable_eplb", "needs enable_expert_parallel.")
        if self.eplb_config != EplbOptions() and not self.enable_eplb:
            raise FieldError("eplb_config", "needs enable_eplb.")
        return self

    @model_validator(mode="after")
    def _check_elastic_ep(self) -> Self:
        if self.elastic_ep_max_dp_size and not self.enable_elastic_ep:
            raise FieldError("elastic_ep_max_dp_size", "needs enable_elastic_ep.")
        if self.enable_elastic_ep and not (self.enable_eplb and self.data_parallel_size > 1):
            raise FieldError("enable_elastic_ep", "needs enable_eplb, and a data_parallel_size of 2 or more.")
        if self.at_largest.data_parallel_size < self.data_parallel_size:
            raise FieldError("elastic_ep_max_dp_size", "is below data_parallel_size. Raise it.")
        return self

    @property
    def layout(self) -> ParallelLayout:
        sizes = (
            self.tensor_parallel_size,
            self.data_parallel_size,
            self.enable_expert_parallel,
            self.pipeline_parallel_size,
        )
        num_redundant = self.eplb_config.num_redundant_experts if self.enable_eplb else None
        first_dp_size = self.data_parallel_size if self.enable_elastic_ep else 0
        return ParallelLayout(*sizes, num_redundant, self.gpus_per_host, first_dp_size)

    @property
    def at_largest(self) -> Self:
        """With the most DP groups that it may have. Use it only to count actors and resources."""
        return self.model_copy(update={"data_parallel_size": self.elastic_ep_max_dp_size or self.data_parallel_size})
