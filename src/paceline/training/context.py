"""Settings and data, resolved and checked on one rank. What can be refused is, before anything costly."""

import contextlib
import copy
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paceline.checkpoint.folder import CheckpointFolder
from paceline.checkpoint.run_folder import CHECKPOINTS
from paceline.compat.robot import why_lerobot_refuses
from paceline.compat.upload import check_upload
from paceline.config.policy import PolicyConfig, RunFacts
from paceline.config.train import TrainConfig
from paceline.data.interface import Dataset, Inherited
from paceline.data.lerobot.dataset import open_dataset
from paceline.data.lerobot.mixing import warn_of_unmatched
from paceline.data.map_style.dataset import open_map_style
from paceline.data.storage.sharing import Sharing
from paceline.device.precision import resolve_precision
from paceline.distributed.layout import resolve_layout
from paceline.distributed.world import World
from paceline.errors import UserError
from paceline.features import ACTION
from paceline.launch.accelerate import launcher_settings
from paceline.optim.presets import resolve_optimization
from paceline.policies.features import bind_features
from paceline.policies.module import check_module
from paceline.tracking.trackers import check_trackers
from paceline.training.evaluator import Evaluator
from paceline.training.plan import resolve_batching
from paceline.training.setup.extra_losses import training_windows
from paceline.training.setup.inheritance import check_frame_rate, find_inherited
from paceline.training.setup.starting_point import base_config
from paceline.training.setup.user_inputs import UserInputs


class RunContext:
    def __init__(
        self,
        asked: TrainConfig,
        inputs: UserInputs,
        folder: Path,
        world: World,
        stack: contextlib.ExitStack,
        ranks: int,
    ) -> None:
        """Nothing is written yet. `stack` closes what the run opens. A dry run hasn't started its `ranks`."""
        self.asked, self.inputs, self.folder, self.world, self.stack = asked, inputs, folder, world, stack
        self.checkpoints = CheckpointFolder(folder / CHECKPOINTS)
        check_upload(asked)
        world.from_main(partial(check_trackers, asked))
        self.launcher = launcher = launcher_settings(world.placement.local_size)
        self.layout = resolve_layout(asked, launcher, ranks)
        if inputs.policy is not None:
            check_module(inputs.policy, self.layout.uses_fsdp)  # before it is copied
        self.batching = resolve_batching(asked, ranks, launcher.accumulation)
        flag = asked.accelerator.mixed_precision
        self.precision = resolve_precision(flag, asked.policy, launcher.precision, world.device)
        inherited = world.from_main(partial(find_inherited, asked, folder / CHECKPOINTS))
        with world.patient(), (sharing := Sharing()).together(world.gather, world.rank):
            self.dataset = dataset = _open_data(asked, inputs, inherited, folder, world, stack, sharing)
            policy = _fit_to_data(asked, dataset, inherited, world)
            # A preset may depend on the features, as ACT's rate for its backbone does on the cameras.
            optimizer, scheduler = resolve_optimization(
                replace(asked, policy=policy), launcher.grad_clip_norm
            )
            self.samples = dataset.samples(training_windows(replace(asked, policy=policy), dataset))
            stack.callback(self.samples.close)
            self.config = replace(
                asked,
                policy=policy,
                optimizer=optimizer,
                scheduler=scheduler,
                global_batch_size=self.batching.total,
                accelerator=replace(copy.deepcopy(asked.accelerator), mixed_precision=self.precision.name),
            )
            """What was `asked`, with presets, precision, features and the global batch filled in."""
            self.evaluator = Evaluator(self.config, dataset, folder, self.precision.autocast, world, stack)
        known = dataset.known_names | self.evaluator.simulated_names
        _check_renames(asked.rename_map, known, dataset.features, inherited.is_own)
        self.speedups: dict[str, Any] | None = None
        """What `auto` has decided, as a checkpoint keeps it."""
        self.speedups_note = ""

    def adopt(self, verdict: dict[str, Any], note: str) -> None:
        """`config` now has the speed-ups that `auto` has turned on."""
        self.speedups, self.speedups_note = verdict, note
        if self.config.accelerator != self.recorded.accelerator:
            self.layout = resolve_layout(self.config, self.launcher, self.batching.ranks)

    @property
    def recorded(self) -> TrainConfig:
        """`config` with auto still auto, so that a run started from it has its own trial."""
        return replace(
            self.config, accelerator=replace(self.asked.accelerator, mixed_precision=self.precision.name)
        )

    @property
    def export_notes(self) -> list[str]:
        """Why the policy won't run in LeRobot, if its kind would."""
        policy = self.config.policy
        reason = policy.capabilities.loads_in_lerobot and why_lerobot_refuses(policy, self.dataset.robot)
        return [f"LeRobot will refuse this policy: {reason}. paceline.load_policy runs it."] if reason else []


def _open_data(
    asked: TrainConfig,
    inputs: UserInputs,
    inherited: Inherited,
    folder: Path,
    world: World,
    stack: contextlib.ExitStack,
    sharing: Sharing,
) -> Dataset:
    if asked.sample_weighting and not (asked.policy.capabilities.weights_samples and inputs.dataset is None):
        raise UserError(
            "--sample_weighting needs a LeRobot dataset, and a policy that declares weights_samples. "
            "--dataset.frame_weights works with any policy."
        )
    if inputs.dataset is None:
        opener = None
        if asked.dataset.streaming:
            from paceline.data.streaming.dataset import open_stream

            timeout_s = asked.parallelism.timeout_s
            opener = open_stream(asked.dataset, folder, inherited.stream, world, timeout_s, stack)
        data = open_dataset(
            asked.dataset,
            rename_map=asked.rename_map | asked.policy.data_renames(),
            tolerance_s=asked.tolerance_s,
            inherited=inherited,
            weighting=asked.sample_weighting,
            sharing=sharing,
            opener=opener,
        )
        check_frame_rate(asked, inherited, data.fps)
        return data
    opaque = asked.policy.takes_any_items
    dataset = open_map_style(asked, inputs.dataset, inputs.held_out, opaque=opaque, inherited=inherited)
    stack.callback(dataset.close)
    if len(set(world.gather(dataset.fingerprint))) > 1:
        raise UserError(
            "The ranks were given different datasets. Give each the whole of it, and seed any random split."
        )
    return dataset


def _fit_to_data(asked: TrainConfig, dataset: Dataset, inherited: Inherited, world: World) -> PolicyConfig:
    policy = asked.policy.with_data(dataset)
    if dataset.features:
        policy = bind_features(
            policy,
            dataset.features,
            rename_map=asked.rename_map,
            allow_new_sizes=asked.finetune.restart_resized,
        )
    joints = dataset.names(ACTION) if ACTION in dataset.features else []
    preset, base = asked.use_policy_training_preset, partial(base_config, asked)
    return policy.for_run(RunFacts(joints, world.device.type, preset, inherited.is_own, base))


def _check_renames(
    rename_map: dict[str, str], known: set[str], features: Collection[str], resumes: bool
) -> None:
    """An unknown name may be a robot's own for one of `features`. Any other renames nothing, anywhere."""
    idle = [name for name, target in rename_map.items() if name not in known and target not in features]
    if idle and not resumes:
        raise UserError(
            f"--rename_map names {idle[0]}, which the data doesn't have. Correct it, or take it out."
        )
    warn_of_unmatched(rename_map, known)
