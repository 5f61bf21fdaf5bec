"""LeRobot's other policies on our engine, against LeRobot's own loop and loader."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import paceline
from paceline import UserError
from paceline.bridge.processor import BridgedProcessor, read_pipelines
from paceline.cli.flags import parse_eval, parse_train
from paceline.compat.policy_config import read_policy_fields
from paceline.compat.pretrained import read_pretrained
from paceline.config.registry import POLICY_TYPES, config_class
from paceline.config.serialization import decode, encode
from paceline.data.sampler import EpochSampler
from paceline.eval.simulation import CHOOSING_SEED
from paceline.training.run import train
from tests.data.synthetic import CAMERA, make_episodes, write_dataset
from tests.policies.vla.tiny import features
from tests.training.support import (
    around_steps,
    assert_identical,
    distance,
    metrics,
    run,
    run_all,
    series,
    weights,
)

pytestmark = pytest.mark.oracle

STATE, SIZE = "observation.state", (40, 40)
PREPROCESSOR = "policy_preprocessor.json"
CODEBOOK = "vqbet.action_head.vqvae_model.vq_layer.layers.0._codebook.embed"
STEPS_THAT_RUN_CODE = [
    ({"class": "some_module.Step", "config": {}}, "some_module.*trust_remote_code=true"),
    (
        {"registry_name": "action_tokenizer_processor", "config": {"trust_remote_code": True}},
        "action_tokenizer_processor.*trust_remote_code=true",
    ),
    ({"class": "lerobot.processor.pipeline.Path", "config": {}}, "ProcessorStep subclass"),
]
FLORENCE = {
    "vision_config": {
        "depths": [1] * 4,
        "embed_dim": [8] * 4,
        "num_heads": [1] * 4,
        "num_groups": [1] * 4,
        "projection_dim": 16,
    },
    "text_config": {"vocab_size": 8, "d_model": 16}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    },
}
TINY = {
    "vqbet": "pretrained_backbone_weights=null crop_shape=[36,36] n_obs_steps=2 n_action_pred_token=2 "
    "action_chunk_size=2 gpt_n_layer=1 gpt_n_head=2 gpt_input_dim=16 gpt_output_dim=16 gpt_hidden_dim=16 "
    "gpt_block_size=20 vqvae_embedding_dim=8 vqvae_enc_hidden_dim=8 vqvae_n_embed=4 "
    "n_vqvae_training_steps=3 scheduler_warmup_steps=2 optimizer_vqvae_weight_decay=0.1",
    "tdmpc": "horizon=3 mlp_dim=16 latent_dim=8 state_encoder_hidden_dim=8 q_ensemble_size=2 "
    "n_gaussian_samples=16 n_pi_samples=4 n_elites=4 cem_iterations=2 target_model_momentum=0.5",
    "xvla": "chunk_size=3 n_action_steps=2 hidden_size=16 depth=1 num_heads=2 num_domains=2 len_soft_prompts=2 "
    "action_mode=auto tokenizer_max_length=6 num_denoising_steps=2 scheduler_warmup_steps=2 "
    f"resize_imgs_with_padding=[64,64] florence_config={json.dumps(FLORENCE, separators=(',', ':'))}",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A dataset for each policy. TD-MPC's has rewards, and no camera."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    root, rng = tmp_path_factory.mktemp("bridge"), np.random.default_rng(0)
    rewarded = [
        episode | {"next.reward": rng.uniform(size=(len(episode["action"]), 1)).astype(np.float32)}
        for episode in make_episodes(cameras=(), env_state=True)
    ]
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "cube": 2}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(root / "tokenizer")
    return {
        "tokenizer": root / "tokenizer",
        "xvla": write_dataset(root / "xvla", make_episodes(size=SIZE), fps=10),
        "vqbet": write_dataset(root / "vqbet", make_episodes(size=SIZE), fps=10),
        "tdmpc": write_dataset(root / "tdmpc", rewarded, fps=10),
    }


def flags(data, kind, folder, *extra):
    policy = [f"--policy.{flag}" for flag in f"type={kind} device=cpu {TINY[kind]}".split()]
    policy += [f"--policy.tokenizer_name={data['tokenizer']}"] if kind == "xvla" else []
    common = ["--steps=6", "--batch_size=4", "--log_freq=1", "--num_workers=0"]
    return [f"--dataset.root={data[kind]}", f"--output_dir={folder}", *policy, *common, *extra]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def load_in_lerobot(folder):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, strict=True)
    return policy, *make_pre_post_processors(config, str(folder))


@pytest.fixture(scope="module", params=TINY)
def trained(request, data, tmp_path_factory):
    """The kind, the run's folder, and its first weights and each step's seed."""
    folder, starts = tmp_path_factory.mktemp("run") / "run", []
    seeds = []

    def before(train_step):
        starts.append(
            {name: value.clone() for name, value in train_step.weights().items()} if not starts else None
        )

    watch = partial(around_steps, before, lambda train_step: seeds.append(torch.initial_seed()))
    run(flags(data, request.param, folder), watch)
    return request.param, folder, starts[0], seeds


def test_training_is_lerobots_own_on_the_same_batches(data, trained):
    from accelerate import Accelerator
    from lerobot.datasets import LeRobotDataset
    from lerobot.datasets.factory import resolve_delta_timestamps
    from lerobot.scripts.lerobot_train import update_policy
    from lerobot.utils.logging_utils import AverageMeter, MetricsTracker

    kind, folder, start, seeds = trained
    saved, preprocess, _ = load_in_lerobot(folder / "checkpoints/last/pretrained_model")
    config = saved.config
    policy = type(saved)(config)
    policy.load_state_dict(start)
    meta = LeRobotDataset("local/data", root=data[kind]).meta
    windows = resolve_delta_timestamps(config, meta)
    dataset = LeRobotDataset("local/data", root=data[kind], delta_timestamps=windows, video_backend="pyav")
    preset, schedule = config.get_optimizer_preset(), config.get_scheduler_preset()
    optimizer = preset.build(policy.get_optim_params())
    scheduler = schedule and schedule.build(optimizer, 6)
    meters = {name: AverageMeter(name) for name in ("loss", "grad_norm", "lr", "update_s")}
    tracker, losses = MetricsTracker(4, len(dataset), 3, meters), []
    for step, seed in enumerate(seeds):
        items = [dataset[int(index)] for index in EpochSampler(len(dataset), 1000).take(4 * step, 4)]
        batch = preprocess(torch.utils.data.default_collate(items))
        torch.manual_seed(seed)
        update_policy(
            tracker, policy, batch, optimizer, preset.grad_clip_norm, Accelerator(cpu=True), scheduler
        )
        losses.append(tracker.loss.val)

    assert series(folder) == pytest.approx(losses, rel=1e-4)
    theirs, ours = policy.state_dict(), saved.state_dict()
    # Part by part, so that a group's rate or the target network's update can't hide behind the backbone.
    for part in (
        "vqvae_model.encoder",
        "_codebook.embed",
        "policy.transformer",
        "model_target.",
        "model._",
        "model.vlm",
        "soft_prompt_hub",
    ):
        one, other, first = ({k: v for k, v in each.items() if part in k} for each in (ours, theirs, start))
        if first:
            assert distance(one, other) < 0.01 * distance(other, first), part


def test_an_agent_acts_as_lerobots_policy_does(trained):
    from lerobot.configs.train import TrainPipelineConfig

    from paceline.inference.predictor import seed_generators

    kind, folder, *_ = trained
    saved = folder / "checkpoints/last/pretrained_model"
    assert TrainPipelineConfig.from_pretrained(saved).policy.type == kind
    policy, preprocess, postprocess = load_in_lerobot(saved)
    agent, episode = paceline.load_policy(folder), make_episodes(size=SIZE, env_state=True, seed=5)[0]
    for seed in (3, 4):
        agent.reset(seed)
        policy.reset()
        for step in range(3):
            observation = {key: episode[key][step] for key in policy.config.input_features}
            batch = {key: torch.from_numpy(value)[None] for key, value in observation.items()}
            if CAMERA in batch:
                batch[CAMERA] = batch[CAMERA].movedim(-1, 1) / 255
            batch["task"], observation["task"] = ["the cube"], "the cube"
            seed_generators(f"{seed}/{step}")
            expected = postprocess(policy.select_action(preprocess(batch)))[0]
            np.testing.assert_allclose(agent.act(observation), expected, rtol=1e-5, atol=1e-5)


def test_fine_tuning_starts_from_checked_weights(data, trained, tmp_path):
    kind, folder, *_ = trained
    base = shutil.copytree(folder / "checkpoints/last/pretrained_model", tmp_path / "base")
    tune = [f"--policy.path={base}", f"--dataset.root={data[kind]}", "--steps=1", "--batch_size=2"]
    starts = []
    whole = load_in_lerobot(base)[0].state_dict()
    watch = partial(around_steps, lambda train_step: starts.append(distance(train_step.weights(), whole)))
    run([*tune, f"--output_dir={tmp_path}/tuned", "--dataset.eval_split=0.3", "--max_eval_samples=4"], watch)
    assert starts == [0]
    assert metrics(tmp_path / "tuned")[-1]["val/loss"] > 0
    load_in_lerobot(tmp_path / "tuned/checkpoints/last/pretrained_model")

    pipeline = json.loads((base / "policy_preprocessor.json").read_text())
    for step, message in STEPS_THAT_RUN_CODE:
        steps = [*pipeline["steps"], step]
        (base / "policy_preprocessor.json").write_text(json.dumps(pipeline | {"steps": steps}))
        with pytest.raises(UserError, match=message):
            paceline.load_policy(base)
    shutil.copy(folder / "checkpoints/last/pretrained_model/policy_preprocessor.json", base)
    save_file(dict(list(weights(folder).items())[1:]), base / "model.safetensors")
    with pytest.raises(UserError, match=r"1 missing|finds no values"):
        run([*tune, f"--output_dir={tmp_path}/broken"])


def test_a_checkpoints_own_code_runs_only_with_trust(trained, tmp_path, monkeypatch):
    base = shutil.copytree(trained[1] / "checkpoints/last/pretrained_model", tmp_path / "base")
    module = f"step_of_{trained[0]}"
    (tmp_path / f"{module}.py").write_text("from lerobot.processor import IdentityProcessorStep as Step")
    monkeypatch.syspath_prepend(tmp_path)
    edit(base / "config.json", lambda config: config.update(trust_remote_code=True))
    edit(base / PREPROCESSOR, lambda each: each["steps"].append({"class": f"{module}.Step", "config": {}}))
    saved = read_pretrained(base)
    with pytest.raises(UserError, match="trust_remote_code=true"):
        BridgedProcessor(saved.config, saved.stats, read_pipelines(saved, keep_stats=True, is_resumed=True))
    assert module not in sys.modules
    paceline.load_policy(base, trust_remote_code=True)
    assert module in sys.modules


def test_a_vla_carries_its_tokenizer_and_keeps_its_anchor(data, tmp_path):
    from lerobot.processor import bind_relative_anchor

    from paceline.inference.predictor import seed_generators

    tokenizer = shutil.copytree(data["tokenizer"], tmp_path / "tokenizer")
    first = run(flags(data | {"tokenizer": tokenizer}, "xvla", tmp_path / "first", "--steps=1"))
    shutil.rmtree(tokenizer)
    tune = [f"--policy.path={first}", f"--dataset.root={data['xvla']}", "--steps=1", "--policy.dtype=float32"]
    tuned = run([*tune, "--num_workers=0", f"--output_dir={tmp_path}/tuned"])
    base = shutil.copytree(tuned / "checkpoints/last/pretrained_model", tmp_path / "base")
    for file, name in ((PREPROCESSOR, "relative"), ("policy_postprocessor.json", "absolute")):
        step = {"registry_name": f"{name}_actions_processor", "config": {"enabled": True}}
        edit(base / file, lambda pipeline, step=step: pipeline["steps"].insert(2, step))

    policy, preprocess, postprocess = load_in_lerobot(base)
    assert bind_relative_anchor(policy, preprocess)
    agent, episode = paceline.load_policy(base), make_episodes(size=SIZE, seed=5)[0]
    agent.reset(3)
    for step in range(3):
        observation = {key: episode[key][step] for key in (STATE, CAMERA)}
        batch = {key: torch.from_numpy(value)[None] for key, value in observation.items()}
        batch |= {CAMERA: batch[CAMERA].movedim(-1, 1) / 255, "task": ["the cube"]}
        seed_generators(f"3/{step}")
        expected = postprocess(policy.select_action(preprocess(batch)))[0]
        np.testing.assert_allclose(
            agent.act(observation | {"task": "the cube"}), expected, rtol=1e-5, atol=1e-5
        )


def test_a_cosmos_that_lerobot_wrote_is_fine_tuned_and_acts_alike(data, tmp_path):
    from lerobot.policies import get_policy_class, make_pre_post_processors
    from lerobot.policies.cosmos3.processor_cosmos3 import START_OF_GENERATION
    from transformers import AutoTokenizer

    from paceline.inference.predictor import seed_generators

    tokenizer = AutoTokenizer.from_pretrained(data["tokenizer"], eos_token="<eos>", unk_token="<unk>")
    tokenizer.add_tokens([START_OF_GENERATION])
    tokenizer.chat_template = "cube"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = layers | {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 32, "rope_parameters": rope}
    projector = {"input_hidden_size": 16, "merger_intermediate_size": 16, "out_hidden_size": 16}
    backbone = {"text_config": text, "vision_config": layers, "projector_config": projector}
    settings = (
        f"type=cosmos3_edge device=cpu tokenizer_name={tmp_path}/tokenizer chunk_size=4 n_action_steps=2 "
    )
    settings += "vae.base_dim=4 vae.decoder_base_dim=4 vae.num_res_blocks=1 num_inference_steps=2"
    new = [f"--policy.{flag}" for flag in (*settings.split(), f"mot_backbone={json.dumps(backbone)}")]
    common = [f"--dataset.root={data['xvla']}", "--steps=2", "--batch_size=1", "--num_workers=0"]
    with pytest.raises(UserError, match="would stay random"):
        run([*new, *common, f"--output_dir={tmp_path}/new"])

    config = replace(parse_train(new).policy, fps=10, **features({CAMERA: (3, *SIZE)})).theirs()
    for part in (get_policy_class(config.type)(config), *make_pre_post_processors(config)):
        part.save_pretrained(tmp_path / "base")
    shutil.rmtree(tmp_path / "tokenizer")
    tuned = run([f"--policy.path={tmp_path}/base", *common, f"--output_dir={tmp_path}/tuned"])

    run(["--resume=true", f"--config_path={tuned}", "--steps=3"])

    policy, preprocess, postprocess = load_in_lerobot(tuned / "checkpoints/last/pretrained_model")
    agent, episode = paceline.load_policy(tuned), make_episodes(size=SIZE, seed=5)[0]
    observation = {key: episode[key][0] for key in (STATE, CAMERA)}
    batch = {key: torch.from_numpy(value)[None] for key, value in observation.items()}
    batch |= {CAMERA: batch[CAMERA].movedim(-1, 1) / 255, "task": ["the cube"]}
    seed_generators("3/0")
    expected = postprocess(policy.select_action(preprocess(batch)))[0]
    agent.reset(3)
    np.testing.assert_allclose(agent.act(observation | {"task": "the cube"}), expected, rtol=1e-5, atol=1e-5)


def test_a_plug_ins_own_loader_may_translate_names_but_not_miss_any(data, tmp_path, monkeypatch):
    package = tmp_path / "lerobot_policy_toy"
    shutil.copytree(Path(__file__).with_name("toy_plug_in"), package)
    (info := tmp_path / "lerobot_policy_toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lerobot_policy_toy\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    folder = run(
        [f"--dataset.root={data['tdmpc']}", "--policy.type=toy", "--steps=2", f"--output_dir={tmp_path}/run"]
    )
    observation = {STATE: np.ones(4), "observation.environment_state": np.ones(5), "task": ""}
    expected = paceline.load_policy(folder).act(observation)

    older = {f"old.{name}": value.clone() for name, value in weights(folder).items()}
    folder = shutil.copytree(folder / "checkpoints/last/pretrained_model", tmp_path / "copy")
    file = folder / "model.safetensors"
    save_file(older, file)
    np.testing.assert_array_equal(paceline.load_policy(folder).act(observation), expected)
    save_file({name: value for name, value in older.items() if name != "old.linear.bias"}, file)
    with pytest.raises(UserError, match=r"finds no values .* for linear.bias"):
        paceline.load_policy(folder)


def test_lerobots_own_dataset_object_trains_as_its_folder_does(data, tmp_path):
    from lerobot.datasets import LeRobotDataset

    def config(name, **more):
        policy = paceline.ACTConfig(
            chunk_size=4, n_action_steps=4, dim_model=16, dim_feedforward=16, dropout=0
        )
        policy.pretrained_backbone_weights = None
        policy.normalization_mapping = {"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
        return paceline.TrainConfig(
            policy, steps=3, log_freq=1, num_workers=1, output_dir=str(tmp_path / name), **more
        )

    windows = {"action": [0, 0.1, 0.2, 0.3]}
    items = LeRobotDataset("local/data", root=data["vqbet"], delta_timestamps=windows, video_backend="pyav")
    ours = train(config("folder", dataset=paceline.DatasetConfig(root=str(data["vqbet"]))))
    assert series(train(config("items"), dataset=items)) == pytest.approx(series(ours), rel=1e-4)


@contextlib.contextmanager
def ranks_agree():
    def after(train_step):
        assert len(set(train_step.world.gather(train_step.weights()[CODEBOOK].sum().item()))) == 1

    with around_steps(after=after):
        yield


@contextlib.contextmanager
def stopped_after(step):
    def after(train_step):
        if train_step.progress.step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    with around_steps(after=after), pytest.raises(paceline.PacelineError, match=f"after step {step}"):
        yield


def test_vqbet_resumes_on_two_ranks_in_either_phase(data, tmp_path):
    whole, resumed = (
        flags(data, "vqbet", tmp_path / name, "--batch_size=2") for name in ("whole", "resumed")
    )
    stops = [(resumed, partial(stopped_after, step)) for step in (2, 4)]
    run_all(2, [([*whole, "--save_freq=3"], ranks_agree), *stops, (resumed,)])
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    assert ["recon_l1_error" in row for row in metrics(tmp_path / "resumed")] == [True] * 3 + [False] * 3
    assert torch.equal(weights(tmp_path / "whole", "000003")[CODEBOOK], weights(tmp_path / "whole")[CODEBOOK])
    policy, *_ = load_in_lerobot(tmp_path / "resumed/checkpoints/last/pretrained_model")
    assert policy.vqbet.action_head.vqvae_model.discretized


def test_tdmpc_trains_under_nproc(data, tmp_path, capfd):
    train(parse_train(flags(data, "tdmpc", tmp_path, "--nproc=2", "--steps=2")))
    output = capfd.readouterr()
    assert "NOT the same run on another number of ranks" in output.out
    assert "reward" not in output.err
    assert metrics(tmp_path)[-1]["reward_loss"] > 0


def test_vqbets_first_phase_counts_updates_and_its_simulator_scores_repeat(tmp_path):
    from paceline.envs.registry import open_simulator

    features = open_simulator(paceline.EnvConfig(type="demo", kwargs={"image_size": 40})).spec.features
    (camera,) = (key for key in features if "image" in key)
    sizes = {"state_dim": features[STATE].shape[0], "action_dim": features["action"].shape[0]}
    root = write_dataset(tmp_path / "data", make_episodes(size=features[camera].shape[1:], **sizes), fps=10)
    renames = json.dumps({CAMERA: "observation.image", camera: "observation.image"})
    env = [
        "--env.type=demo",
        "--env.episode_length=3",
        "--eval.n_episodes=2",
        "--eval.n_videos=0",
        '--env.kwargs={"image_size": 40}',
    ]
    extra = ["--steps=4", "--batch_size=2", "--global_batch_size=4", f"--rename_map={renames}", *env]
    folder = run(flags({"vqbet": root}, "vqbet", tmp_path / "run", *extra))
    assert [("recon_l1_error" in row, "offset_loss" in row) for row in metrics(folder)] == [
        (True, False)
    ] * 3 + [(False, True)]
    replay = [f"--policy.path={folder}", f"--output_dir={tmp_path}/eval", f"--seed={CHOOSING_SEED}"]
    info = paceline.evaluate(parse_eval([*replay, *env]))
    assert info["overall"]["avg_sum_reward"] == metrics(folder)[-1]["eval/avg_sum_reward"]
    _, preprocess, _ = load_in_lerobot(folder / "checkpoints/last/pretrained_model")
    assert preprocess.steps[1].rename_map == {CAMERA: "observation.image"}


def test_every_policys_settings_come_through_unchanged():
    import draccus
    import lerobot.policies
    from lerobot.configs import PreTrainedConfig
    from lerobot.datasets.factory import resolve_delta_timestamps

    # EO-1's config downloads that of its backbone.
    names = PreTrainedConfig.get_known_choices().keys() - {*POLICY_TYPES, "eo1"}
    assert len(names) >= 25
    for name in sorted(names):
        config = parse_train([f"--policy.type={name}", "--policy.device=cpu"]).policy
        expected = lerobot.policies.make_policy_config(name, device="cpu", push_to_hub=False)
        assert draccus.encode(config.theirs()) == draccus.encode(expected), name
        assert encode(decode(config_class(name), json.loads(json.dumps(encode(config))))) == json.loads(
            json.dumps(encode(config))
        )
        assert pickle.loads(pickle.dumps(config)) == config
        saved = json.loads(json.dumps(draccus.encode(expected))) | {"type": name}
        read = decode(config_class(name), read_policy_fields(saved))
        assert draccus.encode(read.theirs()) == draccus.encode(expected), name

        bound = replace(config, **features({CAMERA: (3, *SIZE)}))
        windows = resolve_delta_timestamps(expected, SimpleNamespace(features=bound.features, fps=1)) or {}
        with mock.patch.object(bound, "theirs", return_value=expected):  # some insist on one robot's features
            for key, offsets in bound.windows().offsets.items():
                if key in bound.features:
                    assert list(offsets or [0]) == windows.get(key, [0]), (name, key)

        optimizer, schedule = expected.get_optimizer_preset(), expected.get_scheduler_preset()
        for preset, reference in ((config.optimizer_preset, optimizer), (config.scheduler_preset, schedule)):
            try:
                ours = preset()
            except UserError as refusal:
                assert f"{reference.type}, which Paceline lacks" in str(refusal)
            else:
                assert getattr(reference, "type", "constant").endswith(ours.type)
                assert getattr(ours, "lr", None) == getattr(reference, "lr", None)


def test_a_checkpoint_that_runs_hub_code_needs_trust_even_if_its_type_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"type": "pi0_fast", "action_tokenizer_name": "someone/else"}')
    for more in ([], ["--policy.type=pi0_fast"]):
        with pytest.raises(UserError, match="--trust_remote_code=true"):
            parse_train([f"--policy.path={tmp_path}", *more])
    assert parse_train([f"--policy.path={tmp_path}", "--trust_remote_code"]).policy.trusted


@pytest.mark.parametrize(
    ("kind", "flag", "message"),
    [
        ("vqbet", "--accelerator.fsdp.cpu_offload=true", "can't apply FSDP"),
        ("vqbet", "--accelerator.compile.enable=true", "can't apply --accelerator.compile"),
        ("vqbet", "--policy.vision_backbone=vit", "LeRobot's vqbet refuses: .*ResNet"),
        ("vqbet", "--policy.crop_shape=[84,84]", "LeRobot's vqbet refuses: `crop_shape`"),
        ("vqbet", "--policy.n_action_steps=3", "is not a setting"),
        ("vqbet", "--policy.type=vqbat", "The installed LeRobot adds: .*vqbet"),
        ("xvla", "--policy.freeze_vision_encoder=true", "vision_tower.*would stay random"),
        ("xvla", "--optimizer.freeze=[model.vlm]", "would stay random"),
        ("xvla", "--policy.dtype=int8", "Use one of: float32"),
        ("tdmpc", '--dataset.drop_features=["next.reward"]', "learns from rewards"),
    ],
)
def test_what_cannot_work_is_refused(data, tmp_path, kind, flag, message):
    with pytest.raises(UserError, match=message):
        run(flags(data, kind, tmp_path, flag))


def test_a_failed_download_of_the_backbone_has_a_remedy(data, tmp_path):
    offline = mock.patch("torchvision.models._api.load_state_dict_from_url", side_effect=URLError("no route"))
    imagenet = "--policy.pretrained_backbone_weights=ResNet18_Weights.IMAGENET1K_V1"
    with offline, pytest.raises(UserError, match=r"can't download.*no route.*backbone_weights=null"):
        run(flags(data, "vqbet", tmp_path, imagenet))
