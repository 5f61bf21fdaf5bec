"""Each tuned kernel against the standard layer, in fp64 for the algebra and in fp32 for the rounding."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from paceline.config.module import ModuleConfig
from paceline.device.kernel_swap import FUNCTIONS, LAYERS
from paceline.device.kernels import conv2d as conv2d_module
from paceline.device.kernels import linear, onednn, temporal
from paceline.device.kernels.conv2d import conv2d
from paceline.device.kernels.dropout import Dropout, attention
from paceline.device.kernels.mish import Mish
from paceline.policies.build import build_policy
from paceline.policies.resnet.model import ConvNorm
from paceline.rng import draw
from tests.device.support import build_plain
from tests.policies import tiny
from tests.policies.vla import tiny as vla

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5}


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


def assert_same(fast, plain, inputs):
    assert type(fast.grad_fn) is not type(plain.grad_fn), "the standard kernel ran"
    grad = torch.randn_like(plain)
    results = [(side, *torch.autograd.grad(side, inputs, grad)) for side in (fast, plain)]
    for ours, reference in zip(*results, strict=True):
        assert ours.shape == reference.shape
        assert (ours - reference).norm() <= TOLERANCES[plain.dtype] * reference.norm()


@pytest.mark.parametrize("length", [1, 2, 3, 4, 6, 16, 64])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (5, 1), (7, 1), (9, 1), (11, 1), (3, 2)])
def test_temporal_conv(length, size, stride, dtype):
    conv = temporal.Conv1d(6, 10, size, stride, size // 2, dtype=dtype)
    x = torch.randn(64, length, 6, dtype=dtype, requires_grad=True).mT
    assert_same(conv(x), nn.Conv1d.forward(conv, x), (x, *conv.parameters()))


@pytest.mark.parametrize("length", [1, 4, 7])
def test_temporal_conv_transpose(length, dtype, monkeypatch):
    monkeypatch.setattr(temporal, "_MAX_KEPT_KERNEL", 0)
    conv = temporal.ConvTranspose1d(6, 10, 4, 2, 1, dtype=dtype)
    x = torch.randn(64, length, 6, dtype=dtype, requires_grad=True).mT
    assert_same(conv(x), nn.ConvTranspose1d.forward(conv, x), (x, *conv.parameters()))


@pytest.mark.parametrize("shape", [(5, 4, 24), (1, 8, 24), (3, 1, 24)])
def test_temporal_group_norm(shape, dtype):
    norm = temporal.GroupNorm(4, 24, dtype=dtype)
    nn.init.normal_(norm.weight)
    x = (torch.randn(shape, dtype=dtype) + 1).requires_grad_().mT
    assert_same(norm(x), nn.GroupNorm.forward(norm, x), (x, *norm.parameters()))


@pytest.mark.parametrize("shape", [(70, 300), (3, 25, 300)])
@pytest.mark.parametrize("trains", ["all", "no bias", "input", "weights"])
def test_linear(shape, trains, monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: True)
    torch.manual_seed(0)
    layer = linear.Linear(300, 900, bias=trains != "no bias").requires_grad_(trains != "input")
    x = torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2].requires_grad_(trains != "weights")
    inputs = [each for each in (x, *layer.parameters()) if each.requires_grad]
    assert_same(layer(x), nn.Linear.forward(layer, x), inputs)


def test_convolutions_wide_enough_for_onednn(dtype):
    conv, x = temporal.Conv1d(256, 256, 5, padding=2, dtype=dtype), torch.randn(64, 256, 4, dtype=dtype)
    assert_same(conv(x.requires_grad_()), nn.Conv1d.forward(conv, x), (x, *conv.parameters()))
    for stride in (1, 2):
        conv, x = nn.Conv2d(128, 128, 3, stride, 1, dtype=dtype), torch.randn(4, 128, 16, 16, dtype=dtype)
        fast = conv2d(x.requires_grad_(), conv.weight, conv.bias, stride, 1, 1)
        assert_same(fast, conv(x), (x, *conv.parameters()))


@pytest.mark.parametrize("shape", [(16, 3, 3), (4, 6, 6), (2, 15, 22), (130, 1, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_resnets_pointwise_convolution(shape, stride, dtype):
    conv = ConvNorm(5, 7, 1, nn.Identity, stride).to(dtype)
    x = torch.randn(shape[0], 5, *shape[1:], dtype=dtype, requires_grad=True)
    for layout in (torch.channels_last, torch.contiguous_format):
        ours = conv(x.contiguous(memory_format=layout))
        assert_same(ours, F.conv2d(x, conv.weight, None, stride), (x, conv.weight))


def test_the_precision_setting_is_restored_after_a_failure():
    before = torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), onednn.through_onednn():
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()) == before


@pytest.mark.parametrize(
    ("cpu", "rounds", "used"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"amx_bf16": True}, False, False),
        ({"avx512_f": False}, False, False),
        ({"cpu_name": "Intel Xeon"}, False, False),
    ],
)
def test_onednn_is_used_only_where_it_pays_and_stays_in_fp32(cpu, rounds, used, monkeypatch):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True} | cpu
    )
    monkeypatch.setattr(onednn, "through_onednn", lambda: torch.autocast("cpu", enabled=rounds))
    assert onednn.onednn_is_faster.__wrapped__() == used


def test_mish(dtype):
    x = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e30, -200, 0, 200, 1e30])]).to(dtype)
    x.requires_grad_()
    fast, plain = Mish()(x), F.mish(x)
    torch.testing.assert_close(fast, plain, rtol=TOLERANCES[dtype], atol=1e-30)
    torch.testing.assert_close(*(torch.autograd.grad(side.sum(), x) for side in (fast, plain)))


@pytest.mark.parametrize("shape", [(16, 3, 3), (4, 6, 6), (3, 8, 12), (2, 15, 22), (130, 1, 2), (40, 2, 5)])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_conv2d(shape, size, stride, layout, dtype, monkeypatch):
    monkeypatch.setattr(conv2d_module, "_CHUNK", 500)
    conv = nn.Conv2d(5, 7, size, stride, size // 2, dtype=dtype)
    x = torch.randn(shape[0], 5, *shape[1:], dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    assert_same(
        conv2d(x, conv.weight, conv.bias, stride, size // 2, 1), conv(x.contiguous()), (x, *conv.parameters())
    )


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_has_the_rate_the_mean_and_the_seed(rate):
    x = torch.ones(401, 999, requires_grad=True)
    torch.manual_seed(0)
    y = Dropout(rate)(x)
    dropped = (y == 0).float()
    assert dropped.mean().item() == pytest.approx(rate, abs=0.003)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean().item() == pytest.approx(rate**2, abs=0.003)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(Dropout(rate)(x), y)
    torch.manual_seed(0)
    assert torch.equal(Dropout(rate)(x), y)
    assert torch.equal(Dropout(rate).eval()(x), x)


def test_attention(dtype):
    q, k, v = (torch.randn(2, 3, 5, 4, dtype=dtype, requires_grad=True) for _ in range(3))
    visible = (torch.arange(5) < torch.tensor([[5], [2]]))[:, None, None]
    fast = attention(q, k, v, visible, 1e-30)
    assert_same(fast, F.scaled_dot_product_attention(q, k, v, visible), (q, k, v))
    weights = attention(q, k, torch.eye(5, dtype=dtype).expand(2, 3, 5, 5), None, 0.5)
    plain = (q @ k.mT / 2).softmax(-1)
    assert (weights == 0).any()
    torch.testing.assert_close(weights, 2 * plain * (weights != 0))


def kernels_in(model):
    found = {each for module in model.modules() for each in (type(module), *map(vars(module).get, FUNCTIONS))}
    return found & {*LAYERS.values(), *FUNCTIONS.values()}


SWAPPED = {
    "act": {Dropout, attention, conv2d, linear.Linear, linear.linear},
    "diffusion": {Mish, conv2d, temporal.Conv1d, temporal.ConvTranspose1d, temporal.GroupNorm},
    **dict.fromkeys(vla.VLAS, frozenset({linear.Linear, FUNCTIONS["update_tokens"]})),
}


@pytest.mark.parametrize("kind", SWAPPED)
def test_a_policy_is_built_with_its_kernels_and_computes_what_the_plain_one_does(kind, tmp_path):
    if kind in vla.VLAS:
        config = vla.tiny_config(kind, vla.write_vlm(tmp_path / "vlm"))
        processor = config.build_processor(vla.make_stats(config))
        batch = processor(processor.on_host(vla.raw_batch(config, 8)))
    else:
        config = tiny.make_config(kind, tiny.make_features(cameras=["top"], size=(32, 32)))
        batch = config.build_processor(tiny.make_stats(config.features))(tiny.make_batch(config, 8))
    torch.manual_seed(0)
    fast, plain = config.build(), build_plain(config)
    plain.load_state_dict(fast.state_dict())
    assert not kernels_in(plain)
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert kernels_in(each) == SWAPPED[kind]

    draws, results = draw(fast.loss_draws(), seed=0, step=0, first=0, count=8), []
    for policy in (fast, plain):
        loss = tiny.mean_loss(policy, batch, draws)
        loss.backward()
        grads = [weight.grad.flatten() for weight in policy.parameters() if weight.requires_grad]
        results.append((loss, torch.cat(grads)))
    for ours, reference in zip(*results, strict=True):
        assert (ours - reference).norm() <= 1e-4 * reference.norm()


def test_a_users_module_keeps_its_own_layers_beside_a_built_in_policy():
    own = nn.Sequential(nn.Linear(2, 2), nn.Mish(), nn.Dropout(), nn.Conv1d(2, 2, 1))
    module = nn.ModuleDict({"mlp": own, "act": tiny.make_config("act").build()})
    built = build_policy(ModuleConfig(module=module), meta=False).module
    assert not kernels_in(built["mlp"])
    assert Dropout in kernels_in(built["act"])
