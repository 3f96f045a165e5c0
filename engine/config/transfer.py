"""The schema of `kv_transfer_config`."""

from importlib.util import find_spec
from typing import ClassVar, Literal, NamedTuple, Self

from msgspec import Struct
from pydantic import Field, IPvAnyNetwork, model_validator

from ...models.errors import StartupError
from .validation.schema import FieldError, OptionSchema


class Connector(NamedTuple):
    implementation: str  # "module:class"
    modules: tuple[str, ...]  # any one of them
    extra: str


CONNECTORS = {
    "NixlConnector": Connector(
        "outrider.engine.transfer.nixl_transport:NixlTransport", ("nixl_cu13", "nixl_cu12"), "nixl"
    ),
    "UcxConnector": Connector("outrider.engine.transfer.ucx_transport:UcxTransport", ("ucxx",), "ucx"),
}


class ConnectorOptions(OptionSchema):
    UNSUPPORTED: ClassVar = {"bidirectional_kv_xfer": (False,)}

    backends: list[str] = Field(default=["UCX"], min_length=1)
    kv_lease_duration: float = Field(default=30.0, ge=0.5, le=3600)
    enforce_handshake_compat: bool = True
    peers: list[IPvAnyNetwork] | None = Field(default=None, min_length=1)


class TransferOptions(OptionSchema):
    UNSUPPORTED: ClassVar = {
        "kv_buffer_device": ("cuda",),
        "enable_permute_local_kv": (False,),
        **dict.fromkeys(("engine_id", "kv_port", "kv_connector_module_path"), ()),
    }

    kv_connector: Literal["NixlConnector", "UcxConnector"] = "NixlConnector"
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_load_failure_policy: Literal["recompute", "fail"] = "recompute"
    kv_connector_extra_config: ConnectorOptions = ConnectorOptions()

    @model_validator(mode="after")
    def _check_backends(self) -> Self:
        if self.kv_connector == "UcxConnector" and self.backends != ["UCX"]:
            raise FieldError("kv_connector_extra_config.backends", "UcxConnector has only UCX. Remove it.")
        return self

    @property
    def backends(self) -> list[str]:
        return self.kv_connector_extra_config.backends

    @property
    def lease_s(self) -> float:
        return self.kv_connector_extra_config.kv_lease_duration

    @property
    def produces(self) -> bool:
        return self.kv_role != "kv_consumer"

    @property
    def consumes(self) -> bool:
        return self.kv_role != "kv_producer"

    @property
    def recomputes(self) -> bool:
        return self.kv_load_failure_policy == "recompute"

    def require_library(self) -> None:
        connector = CONNECTORS[self.kv_connector]
        if not any(map(find_spec, connector.modules)):
            raise StartupError(
                f"{self.kv_connector} needs a library that is not installed. In Outrider's folder, run "
                f"`pip install '.[{connector.extra}]'`."
            )


class CompatibilityProfile(Struct, frozen=True):
    """What two engines must have in common to exchange KV caches. The keys are the names that errors show."""

    essential: dict[str, str]
    model_name: str
    drafter: str

    def differences(self, other: "CompatibilityProfile", is_strict: bool) -> list[str]:
        """Without `is_strict`, the model's name and the drafter may differ, since neither changes the output."""
        ours, theirs = (
            each.essential | ({"model name": each.model_name, "drafter": each.drafter} if is_strict else {})
            for each in (self, other)
        )
        differing = [name for name, value in ours.items() if theirs.get(name) != value]
        return [f"{name} is {ours[name]!r} here and {theirs.get(name)!r:.200} there" for name in differing]
