"""Creates the roles. `LocalEngine` and the Ray actors both start an engine with this."""

from importlib import import_module

from ..config.engine_config import EngineConfig
from ..config.parallel import COORDINATOR, DRAFT, SCHEDULER, TARGET, TRANSFER, VERIFIER
from ..role import Role, RoleContext

# Named by module, so that a process imports only what its own role needs.
_ROLE_CLASSES = {
    VERIFIER: ("..verification.verifier", "Verifier"),
    SCHEDULER: ("..scheduling.scheduler", "Scheduler"),
    COORDINATOR: ("..scheduling.coordinator", "Coordinator"),
    DRAFT: ("..drafting.role", "DraftRole"),
    TARGET: ("..execution.target", "TargetRank"),
    TRANSFER: ("..transfer.role", "TransferRole"),
}


def create_role(config: EngineConfig, context: RoleContext) -> Role:
    module, class_name = _ROLE_CLASSES[context.actor_id.role]
    return getattr(import_module(module, __package__), class_name)(config, context)
