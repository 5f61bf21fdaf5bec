"""SmolVLA, pi0 and pi0.5 against LeRobot's, through checkpoints that either side wrote."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import paceline
from paceline.compat.adapters import adapter_for
from paceline.compat.pretrained import read_pretrained, save_pretrained
from paceline.config.registry import config_class
from paceline.features import ACTION, STATE, TASK, pad_key
from paceline.policies.pi0.model import EXPERTS, PALIGEMMAS
from paceline.policies.smolvla.config import SmolVLAConfig
from paceline.policies.smolvla.model import vlm_name
from tests.data.synthetic import make_dataset
from tests.policies.vla.runs import flags
from tests.policies.vla.tiny import (
    features,
    make_draws,
    make_stats,
    raw_batch,
    scrambled,
    tiny_config,
    write_vlm,
)
from tests.training.support import run

TOLERANCE = 1e-4
ALL_TRAINS = {"freeze_vision_encoder": False, "train_expert_only": False}
RELATIVE = {"use_relative_actions": True, "action_feature_names": ["hip", "gripper", "knee"]}


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vla") / "vlm")


@pytest.fixture
def narrow(monkeypatch, vlm):
    """Gives both sides' gemma_2b and gemma_300m the sizes of our dummy. LeRobot has no setting for that."""
    tower, words, depth, vocabulary = PALIGEMMAS["dummy"]
    monkeypatch.setitem(PALIGEMMAS, "gemma_2b", PALIGEMMAS["dummy"])
    monkeypatch.setitem(EXPERTS, "gemma_300m", EXPERTS["dummy"])
    for kind in ("pi0", "pi05"):
        module = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")

        def sizes(variant, module=module):
            shape = words if variant == "gemma_2b" else EXPERTS["dummy"]
            return module.GemmaConfig(shape.width, depth, shape.hidden, 8, 1, shape.head_dim)

        def paligemma(config, build=module.PaliGemmaForConditionalGenerationWithPiGemma):
            config.text_config.vocab_size = vocabulary
            config.vision_config.update(
                {
                    "hidden_size": tower.width,
                    "intermediate_size": tower.hidden,
                    "num_hidden_layers": tower.depth,
                    "num_attention_heads": tower.heads,
                    "projection_dim": words.width,
                }
            )
            return build(config)

        def expert(config, build=module.PiGemmaForCausalLM):
            config.vocab_size = vocabulary
            return build(config)

        monkeypatch.setattr(module, "get_gemma_config", sizes)
        monkeypatch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", paligemma)
        monkeypatch.setattr(module, "PiGemmaForCausalLM", expert)


def narrow_config(kind, vlm, **changes):
    if kind != "smolvla":
        changes |= {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
    return tiny_config(kind, vlm, device="cpu", **changes)


def load_in_lerobot(folder):
    """In fp32. LeRobot builds parts of SmolVLA in bf16, so the weights are loaded again after the cast."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True).float()
    if config.type == "smolvla":
        policy._load_as_safetensor(policy, str(folder / "model.safetensors"), "cpu", strict=True)
    return policy, *make_pre_post_processors(config, pretrained_path=str(folder))


def load_here(folder):
    saved = read_pretrained(folder)
    policy = saved.config.build()
    policy.load_state_dict(dict(saved.weights(policy)))
    return policy, saved.config.build_processor(saved.stats)


def assert_near(ours, theirs, what, floor=0.0):
    error = (ours - theirs).abs().max() / max(theirs.abs().max(), floor)
    assert error <= TOLERANCE, f"{what} differs by {error:.2e} of its largest value"
    return error.item()


def assert_acts_as_adapted(folder, config, adapted, preprocess):
    """Our merged policy acts as LeRobot's does with its adapter, and otherwise than without."""
    policy, processor = load_here(folder)
    raw, draws = raw_batch(config), make_draws(policy)
    their_batch = preprocess(raw | {key: raw[key] / 255 for key in config.cameras})
    with torch.no_grad():
        merged = policy.predict(processor(processor.on_host(raw)), draws)
    assert_near(merged, adapted.predict_action_chunk(their_batch, noise=draws["noise"]), "actions")
    with adapted.disable_adapter():
        assert (merged - adapted.predict_action_chunk(their_batch, noise=draws["noise"])).abs().max() > 0.01


def compare(policy, processor, their_policy, preprocess, postprocess, raw):
    """The relative errors of the loss, the worst gradient and the predicted actions."""
    config, size = policy.config, len(raw[TASK])
    draws = make_draws(policy, size)
    batch = processor(processor.on_host(raw))
    term = policy.loss_terms()["loss"]
    count = term.elements * ((~raw[pad_key(ACTION)]).sum() if term.unpadded else size)
    loss = policy(batch, draws)["loss"] / count
    loss.backward()

    their_batch = preprocess(raw | {key: raw[key] / 255 for key in config.cameras})
    alpha = getattr(config, "time_sampling_beta_alpha", 1.5)
    their_policy.model.sample_noise = lambda *_: draws["noise"]
    their_policy.model.sample_time = lambda *_: draws["time"] ** (1 / alpha) * 0.999 + 0.001
    their_loss, _ = their_policy.train().forward(their_batch)
    their_loss.backward()

    adapter = adapter_for(config.type)
    ours = {adapter.stored_name(config, n): p.grad for n, p in policy.named_parameters() if p.requires_grad}
    theirs = {name: p.grad for name, p in their_policy.named_parameters() if p.grad is not None}
    # The last VLM block's queries get a gradient of zero in LeRobot, and none here.
    assert not any(theirs[name].any() for name in theirs.keys() - ours.keys())
    # A key's bias cancels in the softmax: its gradient is rounding noise, so it is judged by its weight's.
    floors = {name: theirs[name.replace("k_proj.bias", "k_proj.weight")].abs().max() for name in ours}
    worst = max(assert_near(ours[name], theirs[name], name, floors[name]) for name in ours)

    with torch.no_grad():
        actions = processor.actions(policy.eval().predict(batch, draws), raw)
        their_actions = postprocess(their_policy.predict_action_chunk(their_batch))
    return assert_near(loss, their_loss, "loss"), worst, assert_near(actions, their_actions, "actions")


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("smolvla", {}),
        ("smolvla", ALL_TRAINS | {"pad_language_to": "max_length", "prefix_length": 80}),
        (
            "smolvla",
            {"attention_mode": "self_attn", "resize_imgs_with_padding": (48, 48), "num_vlm_layers": 0},
        ),
        ("smolvla", {"self_attn_every_n_layers": -1, "train_state_proj": False, "tokenizer_max_length": 5}),
        ("smolvla", {"add_image_special_tokens": True, "empty_cameras": 1, "train_expert_only": False}),
        ("pi0", {}),
        ("pi0", RELATIVE | {"train_expert_only": True, "empty_cameras": 1, "time_sampling_beta_alpha": 2.0}),
        ("pi05", {}),
        ("pi05", RELATIVE | {"freeze_vision_encoder": True}),
    ],
)
def test_lerobot_computes_the_same_from_our_checkpoint(kind, changes, vlm, narrow, tmp_path):
    config = narrow_config(kind, vlm, **changes)
    policy, stats = scrambled(config.build()), make_stats(config)
    save_pretrained(tmp_path, config, policy.state_dict(), stats)
    compare(policy, config.build_processor(stats), *load_in_lerobot(tmp_path), raw_batch(config))


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["smolvla", "pi0", "pi05"])
def test_we_compute_the_same_from_lerobots_checkpoint(kind, vlm, narrow, tmp_path):
    """It was made for a third camera, which the batch lacks, and holds bf16 tensors beside fp32 ones."""
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

    from paceline.policies.features import bind_features

    config = narrow_config(kind, vlm)
    names = ["chunk_size", "n_action_steps", "max_state_dim", "max_action_dim", "device"]
    names += ["vlm_model_name", "resize_imgs_with_padding"] if kind == "smolvla" else ["image_resolution"]
    fields = {name: getattr(config, name) for name in names}
    if kind != "smolvla":
        fields["text_tokenizer_name"] = str(shutil.copytree(vlm, tmp_path / "moved"))
    three = features(
        {"observation.images.side": (3, 8, 8)} | {k: config.features[k].shape for k in config.cameras}
    )
    for side, named in three.items():
        fields[side] = {key: PolicyFeature(FeatureType(f.type.value), f.shape) for key, f in named.items()}
    their_config = make_policy_config(kind, **fields)
    written = scrambled(get_policy_class(kind)(their_config))
    if kind != "smolvla":
        for layer in written.model.paligemma_with_expert.gemma_expert.model.layers:
            layer.mlp.bfloat16()
    folder = tmp_path / "theirs"
    written.save_pretrained(folder)
    for pipeline in make_pre_post_processors(their_config, dataset_stats=make_stats(config)):
        pipeline.save_pretrained(folder)
    shutil.rmtree(tmp_path / "moved", ignore_errors=True)

    policy, processor = load_here(folder)
    policy.config = bind_features(policy.config, config.features)
    compare(policy, processor, *load_in_lerobot(folder), raw_batch(config))


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvla", {"r": 2}),
        ("pi05", {"r": 2}),
        (
            "pi0",
            {"target_modules": ["fc1", "v_proj"], "full_training_modules": ["state_proj"], "lora_alpha": 3},
        ),
    ],
)
def test_lerobot_adapts_the_same_layers_and_runs_our_adapter(kind, settings, vlm, narrow, tmp_path):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import make_pre_post_processors
    from peft import PeftConfig, PeftModel

    config = narrow_config(kind, vlm)
    save_pretrained(tmp_path / "base", config, scrambled(config.build()).state_dict(), make_stats(config))
    data = make_dataset(tmp_path / "data", cameras=tuple(config.cameras))
    peft = [f"--peft.{name}={json.dumps(value)}" for name, value in settings.items()]
    last = (
        run(flags(data, tmp_path / "base", tmp_path / "run", "--optimizer.lr=1e-2", *peft))
        / "checkpoints/last"
    )
    adapter = last / "pretrained_adapter"

    base, *_ = load_in_lerobot(tmp_path / "base")
    base.config.pretrained_path = tmp_path / "base"
    own_choice = base.wrap_with_peft(peft_cli_overrides=settings).targeted_module_names
    assert set(PeftConfig.from_pretrained(adapter).target_modules) == set(own_choice)

    their_config = PreTrainedConfig.from_pretrained(adapter)
    assert their_config.use_peft
    base, *_ = load_in_lerobot(Path(PeftConfig.from_pretrained(adapter).base_model_name_or_path))
    adapted = PeftModel.from_pretrained(base, adapter)
    preprocess, _ = make_pre_post_processors(their_config, pretrained_path=str(adapter))
    assert_acts_as_adapted(last, config, adapted, preprocess)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvla", {"r": 2}),
        ("pi0", {"target_modules": "all-linear", "lora_alpha": 3}),
        ("pi05", {"target_modules": ["fc1", "patch_embedding"], "full_training_modules": ["time_mlp_in"]}),
    ],
)
def test_we_compute_the_same_from_lerobots_adapter(kind, settings, vlm, narrow, tmp_path):
    config, folder = narrow_config(kind, vlm), tmp_path / "adapter"
    save_pretrained(tmp_path / "base", config, scrambled(config.build()).state_dict(), make_stats(config))
    base, preprocess, postprocess = load_in_lerobot(tmp_path / "base")
    adapted = base.wrap_with_peft(peft_cli_overrides=settings)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    for part in (adapted, base.config, preprocess, postprocess):
        part.save_pretrained(folder)
    assert not (folder / "model.safetensors").exists()

    assert_acts_as_adapted(folder, config, adapted, preprocess)


@pytest.mark.oracle
def test_a_run_of_lerobot_train_is_loaded_by_its_averaged_adapter(vlm, tmp_path):
    from lerobot.policies import make_pre_post_processors
    from peft import PeftModel

    config = narrow_config("smolvla", vlm)
    save_pretrained(tmp_path / "base", config, scrambled(config.build()).state_dict(), make_stats(config))
    data = make_dataset(tmp_path / "data", cameras=tuple(config.cameras))
    line = (
        f"--policy.path={tmp_path}/base --dataset.repo_id=local/data --dataset.root={data} --output_dir={tmp_path}/run "
        "--dataset.video_backend=pyav --steps=3 --batch_size=2 --num_workers=0 --trackio.enable=false --peft.r=2 "
        "--policy.push_to_hub=false --policy.optimizer_lr=0.1 --ema.type=constant --ema.decay=0.5"
    )
    subprocess.run([sys.executable, "-m", "lerobot.scripts.lerobot_train", *line.split()], check=True)

    predictions = []
    for ours, theirs in (
        ("", "pretrained_model_ema"),
        ("checkpoints/last/pretrained_model", "pretrained_model"),
    ):
        policy, processor = load_here(tmp_path / "run" / ours)
        raw, draws = raw_batch(config), make_draws(policy)
        folder = tmp_path / "run/checkpoints/last" / theirs
        adapted = PeftModel.from_pretrained(load_in_lerobot(tmp_path / "base")[0], folder)
        preprocess, _ = make_pre_post_processors(adapted.config, pretrained_path=str(folder))
        their_batch = preprocess(raw | {key: raw[key] / 255 for key in config.cameras})
        with torch.no_grad():
            predictions.append(policy.predict(processor(processor.on_host(raw)), draws))
        assert_near(predictions[-1], adapted.predict_action_chunk(their_batch, noise=draws["noise"]), theirs)
    assert (predictions[0] - predictions[1]).abs().max() > 0.01


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_relative_actions_keep_their_anchor_while_the_robot_moves(kind, vlm, narrow, tmp_path, monkeypatch):
    from lerobot.processor import bind_relative_anchor

    def no_noise(specs, count, **_):
        return {name: torch.zeros(count, *spec.shape) for name, spec in specs.items()}

    monkeypatch.setattr("paceline.inference.predictor.draw", no_noise)
    config = narrow_config(kind, vlm, **RELATIVE)
    save_pretrained(tmp_path, config, scrambled(config.build()).state_dict(), make_stats(config))
    policy, preprocess, postprocess = load_in_lerobot(tmp_path)
    policy.model.sample_noise = lambda shape, _: torch.zeros(shape)
    bind_relative_anchor(policy, preprocess)
    agent = paceline.load_policy(tmp_path)
    for step in range(config.n_action_steps + 2):
        raw = raw_batch(config, size=1, seed=step)
        images = {key: raw[key] for key in config.cameras}
        theirs = {STATE: raw[STATE], TASK: raw[TASK]} | {key: each / 255 for key, each in images.items()}
        ours = {STATE: raw[STATE][0].numpy(), TASK: raw[TASK][0]}
        ours |= {key: each[0].movedim(0, -1).numpy() for key, each in images.items()}
        expected = postprocess(policy.select_action(preprocess(theirs)))[0]
        assert_near(torch.as_tensor(agent.act(ours)), expected, f"action {step}")


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["smolvla", "pi0", "pi05"])
def test_fields_and_defaults_are_lerobots(kind):
    import draccus
    from lerobot.policies.factory import make_policy_config

    from paceline.compat.policy_config import read_policy_fields, write_policy_fields
    from paceline.config.policy import PolicyConfig
    from paceline.config.serialization import decode

    theirs = json.loads(json.dumps(draccus.encode(make_policy_config(kind, device="cpu", push_to_hub=False))))
    ours = write_policy_fields(config_class(kind)(device="cpu"))
    assert theirs["use_peft"] is theirs["trust_remote_code"] is False
    assert ours.keys() <= {*theirs, "type"}
    # All that is left out reads as our default. But LeRobot's SmolVLA keeps a random VLM frozen.
    expected = config_class(kind)(device="cpu", **{"load_vlm_weights": False} if kind == "smolvla" else {})
    assert decode(PolicyConfig, read_policy_fields(theirs | {"type": kind})) == expected
    assert {name for name in ours if name != "type" and ours[name] != theirs[name]} <= {"load_vlm_weights"}


@pytest.mark.oracle
@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_names_and_shapes_at_full_size(kind):
    from lerobot.policies.factory import get_policy_class, make_policy_config

    their_config = make_policy_config(kind, device="cpu")
    their_config.device = "meta"
    config, adapter = config_class(kind)(**features()), adapter_for(kind)
    with torch.device("meta"):
        theirs, ours = get_policy_class(kind)(their_config).state_dict(), config.build().state_dict()
        exported = {adapter.stored_name(config, name): tensor for name, tensor in ours.items()}
        exported |= adapter.extra_weights(config, ours)
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in theirs.items()}
    unallocated = sum(t.numel() for t in theirs.values()) - sum(t.numel() for t in ours.values())
    assert unallocated == 257_152 * (2048 + 1024)


@pytest.mark.full_size
def test_smolvla_at_full_size_on_the_published_vlm(tmp_path):
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import make_pre_post_processors
    from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

    camera = {"observation.images.top": (3, 480, 640)}
    config = SmolVLAConfig(load_vlm_weights=True, device="cpu", **features(camera, state=6, action=6))
    torch.manual_seed(0)
    policy, stats = config.build(), make_stats(config)
    policy.load_backbones()
    save_pretrained(tmp_path, config, policy.state_dict(), stats)

    their_config = PreTrainedConfig.from_pretrained(tmp_path)
    their_policy = SmolVLAPolicy(their_config)
    published = their_policy.model.vlm_with_expert.vlm.state_dict()  # as transformers loads it, in bf16
    for name, weight in policy.state_dict().items():
        assert not vlm_name(name) or torch.equal(weight.bfloat16(), published[vlm_name(name)]), name
    del published
    their_policy._load_as_safetensor(their_policy.float(), str(tmp_path / "model.safetensors"), "cpu", True)

    pipelines = make_pre_post_processors(their_config, pretrained_path=str(tmp_path))
    raw = raw_batch(config, size=2)
    raw[TASK][1] = "Put the 12 cubes in the box, then wave"
    errors = compare(policy, config.build_processor(stats), their_policy, *pipelines, raw)
    print("relative errors of loss, gradients and actions:", errors)
