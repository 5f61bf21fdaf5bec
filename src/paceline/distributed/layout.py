"""How the model is spread over the ranks: the user's flags, over the launcher's settings."""

import logging
from dataclasses import asdict, dataclass, replace

from paceline.config.parallel import AUTO, CompileConfig, DdpConfig
from paceline.config.train import TrainConfig
from paceline.device.cuda_graphs import FLAG, refusal, require_static
from paceline.errors import UserError
from paceline.launch.accelerate import LauncherSettings

logger = logging.getLogger(__name__)

# With a graph for each block, one block's replay would overwrite what another has returned.
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class Layout:
    replicas: int
    shards: int
    reshard_after_forward: bool
    cpu_offload: bool
    recompute: bool
    compile: CompileConfig
    ddp: DdpConfig
    graphs: bool = False

    @property
    def uses_fsdp(self) -> bool:
        return self.shards > 1 or self.cpu_offload

    def __str__(self) -> str:
        if not self.uses_fsdp:
            kind = "replicas" if self.graphs else "DDP"
            name = f"{kind} on {self.replicas} ranks" if self.replicas > 1 else "one process"
        elif self.replicas == 1:
            name = f"FSDP on {self.shards} ranks"
        else:
            name = f"HSDP, {self.replicas} replicas × {self.shards} shards"
        extras = {
            "no resharding": self.uses_fsdp and not self.reshard_after_forward,
            "CPU offload": self.cpu_offload,
            "activation checkpointing": self.recompute,
            f"compiled by {self.compile.backend or 'inductor'}": self.compile.enable,
            "CUDA graphs": self.graphs,
        }
        return ", ".join([name, *(extra for extra, applies in extras.items() if applies)])


def resolve_layout(config: TrainConfig, launcher: LauncherSettings, ranks: int) -> Layout:
    fsdp, mode = config.accelerator.fsdp, config.accelerator.activation_checkpointing.mode
    offload = launcher.cpu_offload if fsdp.cpu_offload is None else fsdp.cpu_offload
    reshard = (
        launcher.reshard_after_forward if fsdp.reshard_after_forward is None else fsdp.reshard_after_forward
    )
    replicas, shards = config.parallelism.dp_replicate, config.parallelism.dp_shard
    if shards is None and replicas is None:
        replicas, shards = launcher.dp_replicate, launcher.dp_shard
    if shards is None:
        implied = offload or fsdp.reshard_after_forward is False or launcher.dp_shard == -1
        shards = -1 if implied else 1
    recompute = launcher.activation_checkpointing or getattr(config.policy, "gradient_checkpointing", False)
    layout = Layout(
        *_mesh(replicas, shards, ranks),
        reshard_after_forward=reshard,
        cpu_offload=offload,
        recompute=recompute if mode is None else mode == "full",
        compile=_compilation(config, launcher),
        ddp=config.accelerator.ddp,
        graphs=bool(config.accelerator.cuda_graphs),
    )
    if layout.graphs:
        require_static(config.policy.capabilities)
        if layout.uses_fsdp:
            raise refusal("doesn't go with sharding or CPU offload, which move the weights in every step")
    return layout if config.policy.capabilities.transformable else _untransformed(layout, config, launcher)


def _untransformed(layout: Layout, config: TrainConfig, launcher: LauncherSettings) -> Layout:
    """The policy's own compile_model and gradient_checkpointing are left to it."""
    recomputes = config.accelerator.activation_checkpointing.mode == "full"
    asked = {
        "FSDP and CPU offload": layout.uses_fsdp,
        "--accelerator.compile": config.accelerator.compile.enable,
        "activation checkpointing": recomputes or launcher.activation_checkpointing,
    }
    for feature in filter(asked.get, asked):
        raise UserError(
            f"Paceline can't apply {feature} to {config.policy.type}, whose blocks it can't see. "
            "Train with plain DDP, and see whether the policy has such a setting of its own."
        )
    return replace(layout, recompute=False, compile=CompileConfig())


def _mesh(replicas: int | None, shards: int, ranks: int) -> tuple[int, int]:
    asked = f"--parallelism.dp_shard={shards}" + (
        f" with --parallelism.dp_replicate={replicas}" if replicas else ""
    )
    if shards == -1:
        shards = max(1, ranks // max(replicas or 1, 1))
    # 1 × 1 is what LeRobot's configs hold by default, and means DDP.
    if replicas in (None, -1) or replicas == shards == 1:
        replicas = ranks // shards
    assert replicas is not None
    if replicas * shards != ranks:
        raise UserError(
            f"{asked} doesn't fit {ranks} rank{'s' * (ranks > 1)}: their product must be the number of ranks. "
            "Change --nproc or the launcher, or use --parallelism.dp_shard=-1 alone."
        )
    return replicas, shards


def _compilation(config: TrainConfig, launcher: LauncherSettings) -> CompileConfig:
    below = launcher.compile
    if getattr(config.policy, "compile_model", False):
        below = CompileConfig(enable=True, mode=getattr(config.policy, "compile_mode", None))
    given = {
        name: value for name, value in asdict(config.accelerator.compile).items() if value not in (None, AUTO)
    }
    settings = CompileConfig(**asdict(below) | given)
    if settings.enable is AUTO and (names := [name for name, value in given.items() if value]):
        raise UserError(f"--accelerator.compile.{names[0]} needs --accelerator.compile.enable=true.")
    if settings.backend not in (None, "inductor"):
        if given.get("mode"):
            raise UserError(
                f"--accelerator.compile.mode is for inductor, not {settings.backend}. Leave it out."
            )
        settings.mode = None
    if settings.enable and settings.mode in _WITHOUT_CUDA_GRAPHS:
        mode = _WITHOUT_CUDA_GRAPHS[settings.mode]
        if not config.accelerator.cuda_graphs:
            logger.warning(
                "Compiling in mode %s: %s needs CUDA graphs, which %s=true turns on.",
                mode,
                settings.mode,
                FLAG,
            )
        settings.mode = mode
    return settings
