"""Language models: transformers' own against the ways in which people write them in Flax."""

import copy
import cProfile
import pstats
import random
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import dualutils as du
from port.models import (
    FlaxNet,
    TorchNet,
    assert_faithful,
    linear,
    normal,
    param,
    randomise,
    run_flax,
)
from support.versions import needs

decoders = pytest.importorskip("port.decoders")
TOKENS, torch_decoder, flax_decoder = decoders.TOKENS, decoders.torch_decoder, decoders.flax_decoder

pytestmark = pytest.mark.slow


def _match(net, flax_net, tokens=TOKENS):
    return du.port.match(net, flax_net, tokens, torch_call=decoders.logits)


def _assert_ports(net, tmp_path, tokens=TOKENS, **style):
    """A saved link moves other weights, which then agree on other tokens, and moves them back."""
    flax_net = flax_decoder(net, **style)
    link = _match(net, flax_net, tokens)
    assert link.report.ok, str(link.report)
    link.save(tmp_path / "link.json")
    link = du.port.load(tmp_path / "link.json")
    link.to_flax(randomise(net, seed=3), flax_net)
    tokens = np.random.default_rng(1).integers(50, size=(3, 8))
    expected = decoders.logits(net, torch.tensor(tokens)).detach()
    np.testing.assert_allclose(run_flax(flax_net, tokens)[..., :50], expected, atol=2e-5)
    back = link.to_torch(flax_net, randomise(copy.deepcopy(net), seed=4))
    torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)
    return link, flax_net


@pytest.mark.parametrize("seed", range(8))
def test_one_function_written_in_many_ways(seed, tmp_path):
    rng = random.Random(seed)
    family = rng.choice(["llama", "phi3", "qwen3"])  # Phi-3 fuses, and Qwen3 has norms on heads.
    style = {
        "letters": "".join(rng.sample(string.ascii_letters, 6)),
        "axes": rng.randrange(1, 1000),
        "qkv": rng.choice(["q k v", "v k q", "qkv", "q kv", "kvq"]),
        "mlp": rng.choice(["g u", "u g", "gu", "ug"]),
        "pairs": rng.choice(["halves", "neighbours"]),
        "scanned": rng.random() < 0.5,
        "padding": rng.choice([0, 14]),
        "head_norms": family == "qwen3",
    }
    _assert_ports(torch_decoder(family), tmp_path, **style)


@pytest.mark.parametrize(
    ("family", "qkv"), [("llama", "qkv"), ("phi3", "q k v"), ("phi3", "kvq"), ("qwen3", "q kv")]
)
def test_fused_grouped_heads_that_rotate_neighbours(family, qkv, tmp_path):
    style = {"qkv": qkv, "pairs": "neighbours", "head_norms": family == "qwen3"}
    _assert_ports(torch_decoder(family), tmp_path, **style)


def _grouped_mm(style):
    return pytest.param("grouped_mm", style, marks=needs("torch", "2.9", "grouped_mm"))


@pytest.mark.parametrize(
    ("in_torch", "style"),
    [
        ("eager", {"experts": "einsum"}),
        ("eager", {"experts": "ragged_dot", "mlp": "ug", "scanned": True}),
        ("eager", {"experts": "modules", "mlp": "u g"}),
        _grouped_mm({"experts": "loop", "mlp": "gu", "scanned": True}),
        _grouped_mm({"experts": "dispatch", "mlp": "u g"}),
        ("batched_mm", {"experts": "gather"}),
    ],
    ids=str,
)
def test_mixtral(in_torch, style, tmp_path):
    net = torch_decoder("mixtral", num_local_experts=4, experts_implementation=in_torch)
    _assert_ports(net, tmp_path, **style)


@pytest.mark.parametrize("hidden", [16, 32], ids=["square when fused", "square"])
def test_a_shared_expert_and_experts_that_get_no_token(hidden, tmp_path):
    sizes = {"moe_intermediate_size": hidden, "shared_expert_intermediate_size": hidden}
    settings = {"norm_topk_prob": True, "qkv_bias": False, "experts_implementation": "eager"}
    net = torch_decoder("qwen2_moe", num_experts=12, num_experts_per_tok=2, **sizes, **settings)
    _assert_ports(net, tmp_path, TOKENS[:1, :4], experts="einsum", shared_expert=True, mlp="u g")


class _ByKeyHead(torch.nn.Linear):
    """Holds each key head beside its queries and values, as Falcon and InternLM do."""

    def forward(self, x):
        parts = super().forward(x).unflatten(-1, (2, -1)).split([16, 8, 8], -1)
        return torch.cat([part.flatten(-2) for part in parts], -1)


def test_a_projection_that_is_fused_by_key_head(tmp_path):
    net = torch_decoder("phi3", num_hidden_layers=1)
    net.model.layers[0].self_attn.qkv_proj = _ByKeyHead(32, 64, bias=False)
    _assert_ports(net, tmp_path, pairs="neighbours")


@pytest.mark.parametrize(("qkv", "pairs"), [("q kv", "neighbours"), ("qkv", "halves")])
def test_biases_that_are_added_after_a_fused_projection_is_split(qkv, pairs, tmp_path):
    _assert_ports(torch_decoder("qwen2"), tmp_path, qkv=qkv, pairs=pairs, biases=True)


def test_keys_and_values_from_a_projection_that_is_fused_by_head(tmp_path):
    net = torch_decoder("phi3", num_hidden_layers=1, num_key_value_heads=4)
    net.model.layers[0].self_attn.qkv_proj = fused = torch.nn.Linear(32, 96)
    fused.register_forward_hook(  # As GPT-NeoX holds it.
        lambda _, x, y: y.unflatten(-1, (4, 3, 8)).transpose(-3, -2).flatten(-3)
    )
    _assert_ports(net, tmp_path, qkv="q kv", biases=True)


class _ExpertModules(torch.nn.Module):
    """A module for each expert, as transformers had before version 5, and most other code has."""

    def __init__(self):
        super().__init__()
        for i in range(4):
            sizes = {"w1": (32, 24), "w2": (24, 32), "w3": (32, 24)}
            layers = {name: torch.nn.Linear(*size, bias=False) for name, size in sizes.items()}
            self.add_module(str(i), torch.nn.ModuleDict(layers))

    def forward(self, x, chosen, scores):
        y = torch.zeros_like(x)
        for i, m in enumerate(self.children()):
            rows, places = torch.where(chosen == i)
            hidden = torch.nn.functional.silu(m.w1(x[rows])) * m.w3(x[rows])
            y[rows] += m.w2(hidden) * scores[rows, places, None]
        return y


@pytest.mark.parametrize("experts", ["ragged_dot", "modules"])
def test_a_torch_module_for_each_expert(experts, tmp_path):
    net = torch_decoder("mixtral", num_local_experts=4)
    for layer in net.model.layers:
        layer.mlp.experts = _ExpertModules()
    _assert_ports(net, tmp_path, experts=experts, mlp="gu")


def test_square_interleaved_experts_with_biases():
    def forward(m, x):
        scores, chosen = jax.lax.top_k(m.router(x), 2)
        dense = (jax.nn.one_hot(chosen, 4) * jax.nn.softmax(scores)[..., None]).sum(-2)
        gate = (jnp.einsum("btd,edf->btef", x, m.g[...]) + m.g_bias[...]).clip(max=7)
        up = (jnp.einsum("btd,edf->btef", x, m.u[...]) + m.u_bias[...]).clip(-7, 7)
        y = jnp.einsum("btef,efd->bted", (up + 1) * gate * jax.nn.sigmoid(1.702 * gate), m.d[...])
        return jnp.einsum("bted,bte->btd", y + m.d_bias[...], dense)

    sizes = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    net = TorchNet(
        lambda m, x: m.mlp(x)[0], mlp=torch_decoder("gpt_oss", **sizes).model.layers[0].mlp
    )
    stacks = {name: param(4, 32, 32) for name in "gud"} | {
        f"{name}_bias": param(4, 32) for name in "gud"
    }
    assert_faithful(net, FlaxNet(forward, router=linear(32, 4), **stacks), normal(2, 5, 32))


def test_a_fault_in_a_mixture_gets_no_false_advice():
    net = torch_decoder("mixtral", num_local_experts=4, num_hidden_layers=1, num_experts_per_tok=3)
    report = _match(net, flax_decoder(net, experts="einsum")).report
    assert not report.unmatched_torch + report.unmatched_flax + report.hints
    (finding,) = report.findings
    assert "the cause was not found" in finding.cause
    net = torch_decoder("mixtral", num_local_experts=4, num_hidden_layers=1, hidden_act="relu")
    (finding,) = _match(net, flax_decoder(net, experts="loop")).report.findings
    assert "Use jax.nn.relu" in finding.cause


@pytest.mark.parametrize(("tied", "logits"), [(True, "cut"), (False, "masked")])
def test_a_padded_vocabulary(tied, logits, tmp_path):
    net = torch_decoder(tie_word_embeddings=tied, num_hidden_layers=1)
    link, flax_net = _assert_ports(net, tmp_path, padding=14, tied=tied, logits=logits)
    assert "The padding gets zeros" in link.report.notes[0]
    assert not flax_net.table[50:].any()


def test_a_head_that_only_torch_ties(tmp_path):
    net = torch_decoder(tie_word_embeddings=True, num_hidden_layers=1)
    link, flax_net = _assert_ports(net, tmp_path, padding=14)
    with pytest.raises(ValueError, match="Tie them in both"):
        link.make_optax(net, torch.optim.SGD(net.parameters()))
    with pytest.raises(ValueError, match="Tie them in both"):
        link.to_flax(net, gradients=True)
    flax_net.head[...] += 1
    flax_net.last[...] += 1
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ValueError, match="table and head differ"):
        link.to_torch(flax_net, net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_head_that_only_flax_ties(tmp_path):
    net = torch_decoder(num_hidden_layers=1)
    flax_net = flax_decoder(net, tied=True)
    net.lm_head.weight.data = net.model.embed_tokens.weight.data.clone()
    _match(net, flax_net).save(tmp_path / "link.json")
    link = du.port.load(tmp_path / "link.json")
    expected = decoders.logits(net, torch.tensor(TOKENS)).detach()
    np.testing.assert_allclose(run_flax(link.to_flax(net, flax_net), TOKENS), expected, atol=2e-5)
    other = torch_decoder(num_hidden_layers=1)
    with pytest.raises(ValueError, match="its copies differ"):
        link.to_flax(other, flax_net)
    assert torch.equal(link.to_torch(flax_net, other).lm_head.weight, net.lm_head.weight)
    with pytest.raises(ValueError, match="trains its copies apart"):
        link.make_optax(net, torch.optim.SGD(net.parameters()))


def _scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 8.0, **settings}}


YARN = _scaled("yarn", original_max_position_embeddings=64)
LLAMA3 = _scaled(
    "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=1024
)


@pytest.mark.parametrize(
    ("in_torch", "style", "words"),
    [
        ({}, {"base": 5e5}, "base is 500,000, torch's is 10,000. Use 10,000."),
        ({}, {"base": 1e6, "pairs": "neighbours"}, "base is 1,000,000, torch's is 10,000"),
        (_scaled("linear"), {}, "are 8 times torch's. Scale them"),
        (YARN, {}, "are 1 to 8 times torch's. Scale them"),
        (_scaled("yarn", factor=1.0, attention_factor=1.25), {}, "the queries by 1.56"),
        (_scaled("yarn", factor=1.0, attention_factor=1.1), {"pairs": "neighbours"}, "by 1.21."),
        ({"family": "mistral", "sliding_window": 4}, {}, "sees 6 keys in Flax, 4 in torch"),
        ({"family": "mistral"}, {}, "a window of 4,096 tokens, and Flax's shows none"),
        ({"family": "mistral"}, {"window": 1024}, "a window of 4,096 tokens"),
        ({}, {"window": 16}, "is longer than the input, and torch's has none"),
        (LLAMA3, {"dtype": "bfloat16"}, "are 1 to 8 times torch's. Scale them"),
        ({}, {"angles": "neighbours"}, "rotates halves, but its angles"),
        ({}, {"pairs": "neighbours", "angles": "halves"}, "Double them by jnp.repeat."),
        ({}, {"repeat": "tile"}, "Use jnp.repeat for that, not jnp.tile"),
        ({"num_attention_heads": 8}, {"repeat": "tile", "qkv": "qkv"}, "not jnp.tile"),
        ({}, {"padding": 14, "logits": "whole"}, "Cut the padded logits with [..., :50]"),
    ],
)
def test_the_usual_mistakes_are_named(in_torch, style, words):
    net = torch_decoder(num_hidden_layers=1, **in_torch)
    report = _match(net, flax_decoder(net, **style)).report
    assert not report.unmatched_torch + report.unmatched_flax, report
    assert len(report.findings) == 1, report
    assert words in report.findings[0].cause


@pytest.mark.parametrize("window", [4, 4096])
def test_a_window_on_both_sides(window):
    net = torch_decoder("mistral", num_hidden_layers=1, sliding_window=window)
    report = _match(net, flax_decoder(net, window=window)).report
    assert report.ok, report
    assert any("shrink it" in note for note in report.notes) == (window > TOKENS.shape[1])


def test_inside_inference_mode():
    net = torch_decoder(num_hidden_layers=1)
    with torch.inference_mode():
        assert _match(net, flax_decoder(net)).report.ok


def test_the_work_grows_no_faster_than_the_model():
    calls = []
    for depth in (1, 2, 8):  # The first one compiles.
        net = torch_decoder(num_hidden_layers=depth)
        flax_net = flax_decoder(net, pairs="neighbours", qkv="v k q", scanned=True)
        with cProfile.Profile() as profile:
            assert _match(net, flax_net).report.ok
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 4 * calls[1]


def test_frequencies_that_a_cast_has_rounded_are_named():
    net = torch_decoder(num_hidden_layers=1).bfloat16()
    (finding,) = _match(net, flax_decoder(net)).report.findings
    assert "differ by a rounding" in finding.cause


def test_a_small_error_in_every_head_is_not_blamed_on_their_order(monkeypatch):
    monkeypatch.setattr("dualutils.port._diagnosis.attention._rotary", lambda _: None)
    net = torch_decoder(num_hidden_layers=1).bfloat16()
    (finding,) = _match(net, flax_decoder(net)).report.findings
    assert "the cause was not found" in finding.cause
