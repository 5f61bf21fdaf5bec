import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch._subclasses.fake_tensor import FakeTensorMode

from paceline.errors import UserError
from paceline.features import ACTION, STATE, TASK, pad_key
from paceline.policies.flow.policy import IMAGE_TOKENS, PATCHES, PREFIX, PROMPT, PROMPT_MASK
from paceline.policies.interface import WANTED
from paceline.policies.smolvla.model import vlm_name
from tests.policies.vla.tiny import (
    TASKS,
    VLAS,
    features,
    make_draws,
    make_stats,
    raw_batch,
    scrambled,
    tiny_config,
)

EVERYTHING_TRAINS = {"freeze_vision_encoder": False, "train_expert_only": False}


def prepared(config):
    torch.manual_seed(0)
    policy = scrambled(config.build())
    processor = config.build_processor(make_stats(config))
    return policy, processor(processor.on_host(raw_batch(config))), make_draws(policy)


def loss_and_gradients(policy, batch, draws):
    policy.zero_grad()
    outputs = policy(batch, draws)
    outputs["loss"].backward()
    return outputs, {name: weight.grad for name, weight in policy.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("kind", VLAS)
def test_every_trainable_weight_gets_a_gradient(kind, vlm):
    _, gradients = loss_and_gradients(*prepared(tiny_config(kind, vlm, **EVERYTHING_TRAINS)))
    assert any(name.startswith("tower.") for name in gradients)
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []


@pytest.mark.parametrize("kind", VLAS)
def test_padding_of_prompts_changes_nothing(kind, vlm):
    policy, batch, draws = prepared(tiny_config(kind, vlm))
    longer = batch | {
        PROMPT: torch.nn.functional.pad(batch[PROMPT], (0, 5), value=7),
        PROMPT_MASK: torch.nn.functional.pad(batch[PROMPT_MASK], (0, 5)),
    }
    torch.testing.assert_close(policy(longer, draws), policy(batch, draws))
    torch.testing.assert_close(policy.predict(longer, draws), policy.predict(batch, draws))


@pytest.mark.parametrize("kind", VLAS)
def test_actions_past_the_episode_are_no_part_of_the_loss(kind, vlm):
    policy, batch, draws = prepared(tiny_config(kind, vlm))
    assert policy.loss_terms()["loss"].unpadded == ACTION
    nothing = torch.zeros_like(batch[pad_key(ACTION)])
    whole, real, padding = (
        policy(batch | {pad_key(ACTION): mask}, draws)["loss"]
        for mask in (nothing, batch[pad_key(ACTION)], ~batch[pad_key(ACTION)])
    )
    assert 0 < real < whole
    torch.testing.assert_close(real + padding, whole)


@pytest.mark.parametrize(
    ("padding", "computed"), [("000000 000011 001111", 12), ("110000 010101 111111", 11), ("111111 " * 3, 0)]
)
def test_leaving_out_the_actions_that_the_loss_ignores_changes_nothing(padding, computed, vlm, monkeypatch):
    policy, batch, draws = prepared(tiny_config("smolvla", vlm, **EVERYTHING_TRAINS))
    batch[pad_key(ACTION)] = torch.tensor([[flag == "1" for flag in row] for row in padding.split()])
    tokens = []
    policy.layers[1].expert.mlp.up_proj.register_forward_hook(
        lambda _, __, out: tokens.append(out.shape[:-1].numel())
    )
    spared = loss_and_gradients(policy, batch, draws)
    monkeypatch.setattr(policy, "needed_tokens", lambda _: None)
    torch.testing.assert_close(spared, loss_and_gradients(policy, batch, draws), rtol=1e-5, atol=1e-4)
    assert tokens == [computed, 18]


@pytest.mark.parametrize(
    ("kind", "changes", "stages"),
    [
        ("smolvla", {}, [PREFIX, IMAGE_TOKENS, PATCHES]),
        ("smolvla", {"add_image_special_tokens": True, "empty_cameras": 1}, [PREFIX, IMAGE_TOKENS, PATCHES]),
        ("smolvla", {"train_expert_only": False}, [PATCHES]),
        ("pi0", {"train_expert_only": True}, [PREFIX, IMAGE_TOKENS, PATCHES]),
        ("pi05", {"train_expert_only": True}, [IMAGE_TOKENS, PATCHES]),
        ("pi0", {}, []),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_stage_replaces_the_images_exactly(kind, changes, stages, dtype, vlm):
    policy, batch, draws = prepared(tiny_config(kind, vlm, **changes))
    offered = policy.frozen_stages(batch[PROMPT].shape[1])
    assert [stage.key for stage in offered] == stages
    for stage in offered:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            outputs, gradients = loss_and_gradients(policy, batch | {WANTED: stage.key}, draws)
            kept = outputs.pop(stage.key).to(dtype)
            assert kept.shape == (3, *stage.shape) and not kept.requires_grad
            blind = {key: value for key, value in batch.items() if key not in policy.config.cameras}
            again = loss_and_gradients(policy, blind | {stage.key: kept}, draws)
        torch.testing.assert_close(again, (outputs, gradients), rtol=0, atol=0)


def test_a_frozen_prefix_leaves_nothing_for_the_backward_pass(vlm):
    policy, batch, draws = prepared(tiny_config("smolvla", vlm))
    recorded = []
    policy.layers[1].register_forward_hook(
        lambda _, __, out: recorded.extend(x.requires_grad for x in out[1])
    )
    policy(batch, draws)
    assert recorded == [False, True]  # images and prompt; the state


@pytest.mark.parametrize("kind", VLAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_heads_and_loss_stay_in_fp32_when_units_are_cast(kind, dtype, vlm):
    policy, batch, draws = prepared(tiny_config(kind, vlm))
    exact = policy(batch, draws)["loss"]
    for unit in policy.units():
        unit.to(dtype)
    seen = {}
    for name in ("action_in_proj", "action_out_proj", "layers.0.expert.mlp.up_proj"):
        policy.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen.update({name: out.dtype})
        )
    with torch.autocast("cpu", dtype):
        loss, actions = policy(batch, draws)["loss"], policy.predict(batch, draws)
    assert list(seen.values()) == [torch.float32, dtype, torch.float32]
    assert loss.dtype == actions.dtype == torch.float32
    torch.testing.assert_close(loss, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("kind", VLAS)
def test_nothing_depends_on_the_values_of_a_batch(kind, vlm):
    """Fake tensors raise wherever the host would have to wait for the device."""
    policy, batch, draws = prepared(
        tiny_config(kind, vlm, num_steps=1)
        if kind == "smolvla"
        else tiny_config(kind, vlm, num_inference_steps=1)
    )
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = {key: mode.from_tensor(value) for key, value in batch.items() if key != TASK}
        assert policy(fake, draws)["loss"].shape == ()
        assert policy.predict(fake, draws).shape == (3, 6, 3)


def test_each_task_is_tokenized_once_and_padded_to_the_longest(vlm, monkeypatch):
    config = tiny_config("smolvla", vlm)
    processor = config.build_processor(make_stats(config))
    processor.expect(TASKS)
    calls, tokenize = [], processor.tokenize
    monkeypatch.setattr(processor, "tokenize", lambda prompts: calls.append(prompts) or tokenize(prompts))
    short, mixed = (processor.on_host(raw_batch(config, size)) for size in (1, 5))
    assert calls == [[TASKS[0] + "\n"], [TASKS[1], TASKS[2] + "\n"]]
    assert short[PROMPT].shape[1] == mixed[PROMPT].shape[1] == mixed[PROMPT_MASK].sum(1).max()
    assert processor.tokenizer.decode(short[PROMPT][short[PROMPT_MASK]]) == TASKS[0] + "\n"


def test_a_prompt_that_is_cut_is_announced(vlm, caplog):
    config = tiny_config("pi0", vlm, tokenizer_max_length=4)
    processor = config.build_processor(make_stats(config))
    processor.expect(TASKS)
    assert "cut to 4 tokens" in caplog.text
    assert processor.on_host(raw_batch(config))[PROMPT].shape == (3, 4)


def test_the_default_length_cuts_no_prompt(vlm):
    config = tiny_config("pi0", vlm)
    with pytest.raises(UserError, match=r"cut to 48 tokens.*tokenizer_max_length=\d+"):
        config.build_processor(make_stats(config)).expect([" ".join(TASKS * 20)])


def test_pi05_spells_out_the_state(vlm):
    config = tiny_config("pi05", vlm)
    stats = make_stats(config)
    stats[STATE] = {"q01": torch.zeros(4).numpy(), "q99": torch.full((4,), 2.0).numpy()}
    processor = config.build_processor(stats)
    batch = processor.on_host({STATE: torch.tensor([[-0.5, 0.0, 1.0, 9.0]]), TASK: [" open_the\ndoor "]})
    assert (
        processor.tokenizer.decode(batch[PROMPT][batch[PROMPT_MASK]])
        == "Task: open the door, State: -1 0 128 255;\nAction: "
    )


def test_relative_actions_leave_the_gripper_absolute_and_invert(vlm):
    names = ["shoulder", "Left_Gripper.pos", "elbow"]
    identity = dict.fromkeys(("VISUAL", "STATE", "ACTION"), "IDENTITY")
    config = tiny_config("pi0", vlm, use_relative_actions=True, action_feature_names=names)
    raw = raw_batch(config)
    plain = replace(config, normalization_mapping=identity).build_processor({})
    origin = raw[STATE][:, None, :3] * torch.tensor([1, 0, 1])
    torch.testing.assert_close(plain(raw)[ACTION], raw[ACTION] - origin)
    processor = config.build_processor(make_stats(config))
    torch.testing.assert_close(processor.actions(processor(raw)[ACTION], raw), raw[ACTION])


@pytest.mark.parametrize(("kind", "words"), [("smolvla", "stays random"), ("pi05", "lerobot/pi05_base")])
def test_a_random_vlm_is_announced(kind, words, vlm, caplog):
    tiny_config(kind, vlm).build().load_backbones()
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and words in record.message


def test_unfreezing_the_tower_alone_is_announced_as_idle(vlm, caplog):
    tiny_config("smolvla", vlm).check_features()
    assert not caplog.records
    tiny_config("smolvla", vlm, freeze_vision_encoder=False).check_features()
    assert "no effect without --policy.train_expert_only=false" in caplog.text


@pytest.mark.parametrize("sharded", [False, True])
def test_the_published_vlm_loads_whole_or_not_at_all(sharded, vlm, tmp_path, caplog):
    folder = shutil.copytree(vlm, tmp_path / "vlm")
    config = tiny_config("smolvla", folder, load_vlm_weights=True)
    source = scrambled(config.build()).state_dict()
    published = {vlm_name(name): weight for name, weight in source.items() if vlm_name(name)}

    def publish():
        files = {
            name: f"{len(name) % 2}.safetensors" if sharded else "model.safetensors" for name in published
        }
        for file in set(files.values()):
            save_file({name: published[name] for name in files if files[name] == file}, folder / file)
        if sharded:
            index = {"metadata": {}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    publish()
    policy = config.build()
    policy.load_backbones()
    for name, weight in policy.named_parameters():
        assert torch.equal(weight, source[name]) != weight.requires_grad, name
    assert not caplog.records

    del published["model.text_model.layers.1.mlp.up_proj.weight"]
    publish()
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj"):
        policy.load_backbones()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("smolvla", {"adapt_to_pi_aloha": True}, "adapt_to_pi_aloha=false"),
        ("smolvla", {"use_cache": False}, "use_cache=true"),
        ("smolvla", {"num_expert_layers": 2}, "num_expert_layers=2"),
        ("smolvla", {"resize_imgs_with_padding": (32, 48)}, "not a square"),
        ("smolvla", {"resize_imgs_with_padding": (40, 40)}, "multiple of 16"),
        ("smolvla", {"expert_width_multiplier": 0.3}, "width 9"),
        ("smolvla", {"vlm_model_name": "/no/such/folder"}, "Can't read the settings of /no/such/folder"),
        ("smolvla", {"rtc_config": {"mode": "trained"}}, "mode=.trained. is not valid"),
        ("smolvla", {"n_action_steps": 7}, "more than a chunk holds"),
        ("smolvla", features(state=9), "max_state_dim=8"),
        ("smolvla", features(cameras={}), "needs a camera"),
        ("pi0", {"time_sampling_beta_beta": 2.0}, "Leave it at 1"),
        ("pi0", {"action_expert_variant": "gemma_300m"}, "action_expert_variant"),
        ("pi0", {"normalization_mapping": {"VISUAL": "MEAN_STD"}}, "VISUAL to IDENTITY"),
        ("pi05", {"use_relative_actions": True, **features(state=2)}, "the state has 2 values"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, changes, message, vlm):
    with pytest.raises(UserError, match=message):
        config = tiny_config(kind, vlm, **changes)
        config.check_features()
        config.build()
