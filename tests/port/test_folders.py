"""Hub folders into sharded models, and back."""

import json
import runpy
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

import dualutils as du
from port import ranks
from port.models import FlaxNet, TorchNet, jit, run_flax
from support.processes import run_ranks
from support.versions import needs

transformers = pytest.importorskip("transformers")
decoders = pytest.importorskip("port.decoders")
TOKENS, load_model = decoders.TOKENS, transformers.AutoModelForCausalLM.from_pretrained

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[1] / "data" / "link-v2.json"
STYLE = {"experts": "einsum", "scanned": True, "padding": 14, "pairs": "neighbours", "qkv": "qkv"}


@pytest.fixture(scope="module")
def net():
    """Its files have a tensor for each expert, and the model has stacks of them."""
    return decoders.torch_decoder("mixtral", num_local_experts=4, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def saved(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    net.save_pretrained(folder, max_shard_size="40KB")
    return folder


@pytest.fixture(scope="module", params=["matched", "stored"])
def link(net, request):
    if request.param == "stored":
        return du.port.load(SAMPLE)
    return du.port.match(
        net, decoders.flax_decoder(net, **STYLE), TOKENS, torch_call=decoders.logits
    )


def _on_mesh(model):
    """Each weight's last axis is split over two devices."""
    mesh = Mesh(np.array(jax.devices()[:2]), ["model"])

    def split(x):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * (x.ndim - 1), "model"))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    nnx.update(model, jax.tree.map(split, nnx.state(model)))
    return model


def _assert_agree(net, flax_net):
    expected = decoders.logits(net, torch.tensor(TOKENS)).detach()
    np.testing.assert_allclose(run_flax(flax_net, TOKENS), expected, atol=2e-5)


def test_from_shards_onto_a_mesh_and_back(link, net, saved, tmp_path):
    assert len(list(saved.glob("*.safetensors"))) > 2
    flax_net = link.to_flax(saved, _on_mesh(decoders.flax_decoder(net, **STYLE)))
    assert {len(x.sharding.device_set) for x in jax.tree.leaves(nnx.state(flax_net))} == {2}
    assert not flax_net.table[...].is_fully_replicated
    _assert_agree(net, flax_net)

    link.to_torch(flax_net, tmp_path / "back")
    back, report = load_model(tmp_path / "back", output_loading_info=True)
    assert not any(report.values()), report
    assert back.config.architectures == ["MixtralForCausalLM"]
    torch.testing.assert_close(back.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert du.checkpoint.load(tmp_path / "back").keys() == du.checkpoint.load(saved).keys()


def test_from_file_to_file_and_back(link, net, saved, tmp_path):
    link.to_flax(str(saved), tmp_path / "flax")
    state = nnx.state(flax_net := decoders.flax_decoder(net, **STYLE))
    flat = du.checkpoint.load(tmp_path / "flax", backend="jax")
    nnx.replace_by_pure_dict(state, nnx.traversals.unflatten_mapping(flat, sep="/"))
    nnx.update(flax_net, state)
    _assert_agree(net, flax_net)
    link.to_torch(tmp_path / "flax", tmp_path / "back")
    written, original = (du.checkpoint.load(folder) for folder in (tmp_path / "back", saved))
    torch.testing.assert_close(written, original, rtol=0, atol=0)
    with pytest.raises(FileExistsError, match="pass a new folder"):
        link.to_flax(saved, saved)


def test_on_two_processes(saved, tmp_path):
    results = run_ranks(ranks.there_and_back, "jax", 2, SAMPLE, saved, tmp_path)
    files = ["config.json", "generation_config.json", "model.safetensors"]
    assert results == [((64, 16), files)] * 2
    written, original = du.checkpoint.load(tmp_path), du.checkpoint.load(saved)
    torch.testing.assert_close(written, original, rtol=0, atol=0)


@needs("flax", "0.12", "weights that shard themselves")
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_a_model_that_says_how_it_is_sharded(axes, tmp_path):
    rows = PartitionSpec("data", None, None)
    placed = {"out_sharding": rows} if axes == "Explicit" else {}

    def forward(m, tokens):
        return m.b(jax.nn.tanh(m.a(m.table[...].at[tokens].get(**placed))), **placed)

    def build():
        def dense(*sizes, spec):
            init = nnx.with_partitioning(nnx.initializers.zeros, spec)
            return nnx.Linear(*sizes, kernel_init=init, rngs=nnx.Rngs(0))

        a, b = dense(8, 16, spec=(None, "model")), dense(16, 8, spec=("model", None))
        return FlaxNet(forward, table=nnx.Param(jax.numpy.zeros((50, 8))), a=a, b=b)

    layers = {"table": nn.Embedding(50, 8), "a": nn.Linear(8, 16), "b": nn.Linear(16, 8)}
    net = TorchNet(lambda m, x: m.b(m.a(m.table(x)).tanh()), **layers)
    du.checkpoint.save(tmp_path / "net.safetensors", net.state_dict())
    kinds = (getattr(jax.sharding.AxisType, axes),) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=kinds)):
        flax_net = nnx.eval_shape(build)
        du.port.match(net, flax_net, TOKENS).to_flax(tmp_path, flax_net)
        actual = flax_net(jax.numpy.asarray(TOKENS))
    assert flax_net.a.kernel[...].addressable_data(0).shape == (8, 8)
    np.testing.assert_allclose(actual, net(torch.tensor(TOKENS)).detach(), atol=1e-5)


def test_a_folder_with_the_model_s_own_names_and_no_prefix(link, net, tmp_path):
    state = {k.removeprefix("model."): x.clone() for k, x in net.state_dict().items()}
    state["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, link.to_flax(tmp_path), link.to_flax(net))


def _add_a_layer(shard):
    tensors, name = safetensors.torch.load(shard.read_bytes()), "model.layers.2.norm.weight"
    safetensors.torch.save_file(tensors | {name: torch.ones(32)}, shard)
    index = json.loads((path := shard.with_name("model.safetensors.index.json")).read_text())
    index["weight_map"][name] = shard.name
    path.write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "{}"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-4]), "{} is truncated"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), "{}.*LFS"),
        (_add_a_layer, "has model.layers.2.norm.weight, which the link's torch model lacks"),
    ],
    ids=["missing", "cut short", "a pointer", "another model"],
)
def test_a_bad_shard_is_named_before_anything_is_written(net, saved, damage, words, tmp_path):
    link, folder = du.port.load(SAMPLE), shutil.copytree(saved, tmp_path / "hub")
    damage(shard := max(folder.glob("*.safetensors")))
    flax_net = decoders.flax_decoder(net, **STYLE)
    for target in (flax_net, tmp_path / "flax"):
        with pytest.raises((OSError, ValueError), match=words.format(shard.name)):
            link.to_flax(folder, target)
    assert {type(x) for x in jax.tree.leaves(nnx.state(flax_net))} == {jax.ShapeDtypeStruct}
    assert list(tmp_path.iterdir()) == [folder]


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.download(SMOLLM)
def test_a_real_model_s_twin_writes_the_same_text(tmp_path):
    net, tokenizer = load_model(SMOLLM), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    flax_net = _on_mesh(decoders.flax_decoder(net, base=1e5, epsilon=1e-5, tied=True, scanned=True))
    link = du.port.match(net, flax_net, prompt.input_ids[:, -6:], torch_call=decoders.logits)
    assert link.report.ok, link.report
    graph, state = nnx.split(link.to_flax(SMOLLM, flax_net))

    expected = load_model(SMOLLM, dtype=torch.float32).generate(**prompt, max_new_tokens=12).numpy()
    start, tokens = prompt.input_ids.shape[1], expected.copy()
    tokens[:, start:] = 0
    predict = jit(lambda state, tokens: nnx.merge(graph, state)(tokens).argmax(-1))
    for i in range(start, tokens.shape[1]):
        tokens[0, i] = np.asarray(predict(state, tokens))[0, i - 1]
    assert tokenizer.decode(tokens[0, start:]) == tokenizer.decode(expected[0, start:])
    assert "Paris" in tokenizer.decode(tokens[0, start:])

    back, report = load_model(link.to_torch(flax_net, tmp_path), output_loading_info=True)
    assert not any(report.values()), report
    assert all(torch.equal(back.state_dict()[name], x) for name, x in net.state_dict().items())
    shutil.rmtree(tmp_path)


def _peak(call, *arguments):
    """Unlike the benchmark's own figure, this does not depend on what the process did before."""
    tracemalloc.start()
    try:
        call(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_in_a_small_form_of_the_benchmark(tmp_path, capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "large_port.py"))
    hub, sizes, peaks = tmp_path / "hub", [], []
    for layers in (1, 5):
        shutil.rmtree(hub, ignore_errors=True)
        benchmark["generate"](hub, layers, 1024)
        sizes.append(benchmark["size_of"](hub))
        peaks.append(_peak(benchmark["match"], tmp_path, TOKENS[:1, :3]))
    assert "Matching: 100%" in capsys.readouterr().err
    largest, before = 8000 * 1024 * 4, benchmark["checksums"](hub)
    assert peaks[1] < 5 * largest
    assert peaks[1] - peaks[0] < 0.3 * (sizes[1] - sizes[0])  # Only activations add up.
    assert _peak(benchmark["file_to_flax_model"], tmp_path) < 1.3 * sizes[1]
    assert _peak(benchmark["file_to_flax_file"], tmp_path) < 0.3 * sizes[1]
    assert _peak(benchmark["flax_file_to_file"], tmp_path) < 0.3 * sizes[1]
    assert benchmark["checksums"](hub) == before
    shutil.rmtree(tmp_path)
