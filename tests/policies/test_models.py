"""What the engine relies on in ACT and Diffusion. Their mathematics is compared in tests/oracle."""

import copy
import fnmatch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from paceline.errors import UserError
from paceline.features import ACTION, pad_key
from paceline.policies.diffusion.vision import resize_and_crop
from paceline.rng import draw
from tests.policies.tiny import make_batch, make_config, make_features, make_stats, mean_loss

CAMERAS = make_features(cameras=["top", "wrist"], size=(36, 40))
VARIANTS = {
    "act": ("act", CAMERAS, {"n_vae_encoder_layers": 2}),
    "act-no-state": ("act", make_features(state=0), {"pre_norm": True}),
    "diffusion": ("diffusion", CAMERAS, {"crop_shape": (33, 33), "do_mask_loss_for_padding": True}),
}


def make_inputs(policy, size=3):
    config = policy.config
    batch = config.build_processor(make_stats(config.features))(make_batch(config, size))
    del batch["task"]
    keys = {"seed": 0, "step": 0, "first": 0, "count": size}
    return batch, draw(policy.loss_draws(), **keys), draw(policy.predict_draws(), **keys)


@pytest.fixture(scope="module", params=VARIANTS)
def policy(request):
    kind, features, fields = VARIANTS[request.param]
    torch.manual_seed(0)
    return make_config(kind, features, **fields).build()


def test_every_parameter_gets_a_gradient_in_its_own_layout(policy):
    batch, draws, _ = make_inputs(policy)
    names, parameters = zip(*policy.named_parameters(), strict=True)
    grads = torch.autograd.grad(mean_loss(policy, batch, draws), parameters)
    for name, parameter, grad in zip(names, parameters, grads, strict=True):
        assert parameter.ndim > 0 and parameter.is_contiguous(), name
        assert grad.isfinite().all(), name


@torch.no_grad()
def test_sums_and_predictions_do_not_depend_on_how_a_batch_is_split(policy):
    inputs = make_inputs(policy, 4)
    parts = [[{key: each[key][rows] for key in each} for each in inputs] for rows in (slice(1), slice(1, 4))]
    state = torch.get_rng_state()
    for name, total in policy(*inputs[:2]).items():
        torch.testing.assert_close(total, sum(policy(*part[:2])[name] for part in parts), rtol=1e-5, atol=0)
    pieces = [policy.predict(batch, draws) for batch, _, draws in parts]
    torch.testing.assert_close(policy.predict(inputs[0], inputs[2]), torch.cat(pieces), rtol=0, atol=1e-4)
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_heads_and_losses_stay_in_fp32(policy, dtype):
    batch, draws, noise = make_inputs(policy, 1)
    exact = policy(batch, draws)
    with torch.autocast("cpu", dtype):
        sums, actions = policy(batch, draws), policy.predict(batch, noise)
    assert {each.dtype for each in (actions, *sums.values())} == {torch.float32}
    assert not torch.equal(actions, actions.to(dtype).float())
    for name in exact:
        assert sums[name] != exact[name]
        assert sums[name].item() == pytest.approx(exact[name].item(), rel=0.05)


def test_a_step_never_reads_a_value(policy):
    """Fake tensors refuse .item() and shapes that depend on data."""
    inputs = make_inputs(policy)
    with FakeTensorMode() as mode:
        fake = policy.config.build()
        batch, draws, noise = ({key: mode.from_tensor(each[key]) for key in each} for each in inputs)
        sum(fake(batch, draws).values()).backward()
        observations = {key: batch[key] for key in policy.config.input_features}
        assert fake.eval().predict(observations, noise).shape[1] >= policy.config.n_action_steps


def test_units_are_disjoint_in_forward_order_and_own_their_weights(policy):
    """As under FSDP, a unit's weights exist only during its forward."""
    batch, draws, _ = make_inputs(policy)
    sharded, calls = copy.deepcopy(policy).requires_grad_(False), []
    whole = {parameter: parameter.data for unit in sharded.units() for parameter in unit.parameters()}
    assert len(whole) == sum(len(list(unit.parameters())) for unit in sharded.units())

    def gather(unit, inputs):
        calls.append(unit)
        for parameter in unit.parameters():
            parameter.data = whole[parameter]

    def release(unit, *_):
        for parameter in unit.parameters():
            parameter.data = torch.empty(0)

    for unit in sharded.units():
        release(unit)
        unit.register_forward_pre_hook(gather)
        unit.register_forward_hook(release)
    torch.testing.assert_close(sharded(batch, draws), policy(batch, draws))
    assert calls == sharded.units() == [module for module in sharded.modules() if module in calls]


@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_compiles_without_a_graph_break_to_the_same_loss(kind):
    """Compiled, a policy runs the standard kernels, so this also compares the tuned ones with them."""
    policy = make_config(kind, make_features(cameras=["top"] if kind == "act" else [], size=(32, 32))).build()
    batch, draws, _ = make_inputs(policy, 16 if kind == "diffusion" else 2)
    compiled = torch.compile(policy, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch, draws), policy(batch, draws), rtol=1e-5, atol=0)


def test_padded_actions_do_not_reach_the_loss_of_act():
    policy = make_config("act").build()
    batch, draws, _ = make_inputs(policy)
    changed = batch | {ACTION: batch[ACTION].masked_fill(batch[pad_key(ACTION)][..., None], 50.0)}
    torch.testing.assert_close(policy(changed, draws), policy(batch, draws))


def test_dropout_follows_the_global_seed():
    policy = make_config("act", dropout=0.3).build()
    batch, draws, _ = make_inputs(policy)

    def loss(seed):
        torch.manual_seed(seed)
        return mean_loss(policy, batch, draws)

    assert loss(1) == loss(1) != loss(2)


def test_each_sample_has_its_own_crop_for_all_its_frames():
    config = make_config("diffusion", CAMERAS, crop_shape=(30, 31))
    frames = torch.rand(2, 2, 3, 36, 40)
    crops = resize_and_crop(config, frames, torch.tensor([[0.0, 1 - 2**-24], [1 - 2**-24, 0.25]]))
    assert torch.equal(crops[0], frames[0, ..., :30, 9:])
    assert torch.equal(crops[1], frames[1, ..., 6:, 2:33])


def test_diffusion_is_not_trained_for_actions_that_its_sampler_would_clip_away():
    standardized = {"normalization_mapping": {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}}
    with pytest.raises(UserError, match="within one deviation"):
        make_config("diffusion", **standardized)
    for remedy in ({"clip_sample": False}, {"clip_sample_range": 5}, {"pretrained_path": "trained"}):
        make_config("diffusion", **standardized, **remedy)


def test_the_backbone_has_its_own_rate():
    assert make_config("act", CAMERAS).optimizer_preset().lr_by_name == {"backbone.*": 1e-5}
    assert make_config("act", optimizer_lr=1e-3).optimizer_preset().lr_by_name is None
    config = make_config("act", CAMERAS, optimizer_lr=1e-3)
    ((pattern, rate),) = config.optimizer_preset().lr_by_name.items()
    with torch.device("meta"):
        policy = config.build()
    assert rate == 1e-5
    assert len(fnmatch.filter(dict(policy.named_parameters()), pattern)) == len(
        list(policy.backbone.parameters())
    )
