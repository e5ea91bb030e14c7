"""du.port on models that were written by others, for both frameworks, with no `pairs`."""

import copy
import random

import jax
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

import dualutils as du
from peers import published

# Neither call uses their mask embeddings, and what is not computed pairs only by name.
WITH_UNUSED_WEIGHTS = ("dinov2", "wav2vec2")


def _renamed(pair):
    """Give every torch module and parameter a meaningless name, and a new place in the order."""
    rng, model = random.Random(0), copy.deepcopy(pair.torch_model)
    for module in list(model.modules()):
        is_list = isinstance(module, (nn.Sequential, nn.ModuleList))
        for table in [module._parameters] + [module._modules] * (not is_list):
            items = list(table.items())
            vars(module).update(items)  # The model's own code still finds them.
            table.clear()
            table.update((f"x{rng.getrandbits(32):x}", x) for _, x in rng.sample(items, len(items)))
    return pair._replace(torch_model=model)


def _perturb(model):
    """A fresh model's biases are all zero and its scales one, which would hide a swap."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        statistics = [x for name, x in model.named_buffers() if "running_" in name]
        for x in [*(x for x in model.parameters() if x.requires_grad), *statistics]:
            x += 0.05 * torch.randn(x.shape, generator=generator)


def _match(pair):
    models = pair.torch_model, pair.flax_model.module
    return du.port.match(*models, *pair.inputs.values(), **pair.arguments())


def _check(pair):
    link = _match(pair)
    assert link.report.ok, link.report
    variables = link.to_flax(pair.torch_model, pair.arguments()["variables"])

    inputs = [x[::-1].copy() for x in pair.inputs.values()]
    with torch.no_grad():
        expected = pair.torch_call(pair.torch_model, *map(torch.from_numpy, inputs)).numpy()
    actual = np.asarray(jax.jit(pair.run_flax)(variables, *inputs))
    assert np.abs(actual - expected).max() <= 1e-5 * np.abs(expected).max()

    state = pair.torch_model.state_dict()
    back = link.to_torch(variables)
    assert all(x.tobytes() == state[name].numpy().tobytes() for name, x in back.items())
    assert {name for name, x in pair.torch_model.named_parameters() if x.requires_grad} <= set(back)
    return variables


@pytest.mark.parametrize("name", published.MODELS)
def test_a_tiny_model(name):
    pair = published.tiny(name)
    _perturb(pair.torch_model)
    variables = _check(pair)
    if name not in WITH_UNUSED_WEIGHTS:
        jax.tree.map(np.testing.assert_array_equal, _check(_renamed(pair)), variables)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "vit"])
def test_the_map_is_the_one_that_transformers_has_by_name(name):
    pair = published.tiny(name)
    _perturb(pair.torch_model)
    ours = _match(_renamed(pair)).to_flax(_renamed(pair).torch_model)["params"]
    flax_model = type(pair.flax_model)(pair.torch_model.config)
    theirs = convert_pytorch_state_dict_to_flax(pair.torch_model.state_dict(), flax_model)
    theirs = dict(jax.tree.leaves_with_path(theirs))
    for path, x in jax.tree.leaves_with_path(ours):
        np.testing.assert_array_equal(x, theirs[path])


@pytest.mark.download
def test_pretrained_distilgpt2():
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 12))
    pair = published.with_flax("GPT2LMHeadModel", model, {"input_ids": tokens})
    variables = _check(pair)
    jax.tree.map(np.testing.assert_array_equal, _check(_renamed(pair)), variables)


def test_a_real_difference_is_found():
    """Without token types, Flax's ELECTRA takes ones where torch's takes zeros."""
    (finding,) = _match(published.tiny("electra")._replace(inputs=published.WORDS)).report.findings
    assert finding.torch_layer == "electra.embeddings_project"
