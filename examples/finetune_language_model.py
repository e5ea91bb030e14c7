"""Fine-tune distilgpt2 without ever holding its logits, and find the bad documents on the way.

    python examples/finetune_language_model.py --backend torch
    python examples/finetune_language_model.py --backend jax

Needs the `transformers` and `flax` extras, and downloads 350 MB once. The text is the Python
language reference, which comes with Python (Python Software Foundation). Two documents are spoiled.
"""

import argparse
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch
from flax import nnx
from transformers import AutoModelForCausalLM, AutoTokenizer

import dualutils as du

MODEL, LENGTH, BATCH_SIZE, LEARNING_RATE, IGNORE = "distilbert/distilgpt2", 64, 8, 5e-5, -100
METRICS = du.metrics.Collection(
    text=du.metrics.Perplexity(), top=du.metrics.TopKAccuracy((1, 5)), fit=du.metrics.Calibration()
)


class Learner(NamedTuple):
    """Each takes tokens and labels, and returns the loss and its summary."""

    train: Callable[..., Any]
    evaluate: Callable[..., Any]


def load_documents(count: int) -> list[str]:
    """Paragraphs of prose. The first is then garbled, and the second repeats one word."""
    paragraphs = {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    prose = sorted(x for x in paragraphs if len(x) > 200 and x[0].isupper())
    rng = np.random.default_rng(0)
    documents = [prose[i] for i in rng.permutation(len(prose))[:count]]
    documents[:2] = " ".join(rng.permutation(documents[0].split())), "spam " * LENGTH
    return documents


def tokenize(documents: list[str]) -> tuple[Any, Any]:
    """The tokens, and at each position the token that follows it."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    batch = tokenizer(
        documents, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="np"
    )
    labels = np.where(batch.attention_mask, batch.input_ids, IGNORE)
    # transformers shifts inside the model. Shifting the labels leaves the hidden states uncopied.
    return batch.input_ids, np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=IGNORE)


def on_torch(model: Any) -> Learner:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.0)

    def loss_of(tokens: Any, labels: Any) -> Any:
        hidden = model.base_model(torch.from_numpy(tokens), use_cache=False).last_hidden_state
        layer = model.get_output_embeddings()
        head = du.logits.Linear(hidden, layer.weight, layer.bias)
        return du.logits.cross_entropy(head, labels, ignore_index=IGNORE)

    def train(tokens: Any, labels: Any) -> Any:
        loss, summary = loss_of(tokens, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), summary

    return Learner(train, torch.no_grad()(loss_of))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.before_attention = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.before_mlp = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: Any) -> Any:
        x += self.attention(self.before_attention(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.before_mlp(x))))


class GPT2(nnx.Module):
    """Returns the hidden states. The head is tied to `words`."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.places = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        blocks = [Block(config.n_embd, config.n_head, rngs) for _ in range(config.n_layer)]
        self.blocks = nnx.Sequential(*blocks)
        self.norm = nnx.LayerNorm(config.n_embd, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: Any) -> Any:
        return self.norm(self.blocks(self.words(tokens) + self.places(np.arange(tokens.shape[1]))))


def on_jax(pretrained: Any) -> Learner:
    model = nnx.eval_shape(lambda: GPT2(pretrained.config, nnx.Rngs(0)))
    link = du.port.match(
        pretrained.base_model,
        model,
        torch.arange(10).view(2, 5),
        torch_call=lambda net, tokens: net(tokens, use_cache=False).last_hidden_state,
    )
    link.to_flax(pretrained.base_model, model)
    graph, weights = nnx.split(model)
    optimizer = optax.adam(LEARNING_RATE)
    moments = optimizer.init(weights)

    @jax.jit
    def loss_of(weights: Any, tokens: Any, labels: Any) -> Any:
        model = nnx.merge(graph, weights)
        head = du.logits.Linear(model(tokens), model.words.embedding[...])
        return du.logits.cross_entropy(head, labels, ignore_index=IGNORE)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, moments: Any, *batch: Any) -> Any:
        result, gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), moments, result

    def train(*batch: Any) -> Any:
        nonlocal weights, moments
        weights, moments, result = step(weights, moments, *batch)
        return result

    return Learner(train, lambda *batch: loss_of(weights, *batch))


def report(title: str, learner: Learner, tokens: Any, labels: Any) -> None:
    state = METRICS.init()
    for start in range(0, len(tokens), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        summary = learner.evaluate(tokens[rows], labels[rows])[1]
        state = METRICS.update(state, summary, labels[rows])
    scores = METRICS.compute(state)
    print(title, *(f"{x} {scores[x]:.4f}" for x in ("perplexity", "top1", "top5", "ece")), sep="  ")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["torch", "jax"], default="torch")
    parser.add_argument("--steps", type=int, default=32, help="of one epoch")
    parser.add_argument("--held-out", type=int, default=32, help="documents to evaluate on")
    args = parser.parse_args(argv)

    size = args.steps * BATCH_SIZE
    documents = load_documents(size + args.held_out)
    tokens, labels = tokenize(documents)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL
    ).eval()  # No dropout, so both backends agree.
    first = torch.from_numpy(tokens[:BATCH_SIZE])
    with torch.no_grad():
        own = model(first, labels=first.where(first != model.config.eos_token_id, IGNORE)).loss
    learner = (on_torch if args.backend == "torch" else on_jax)(model)
    report("Before", learner, tokens[size:], labels[size:])

    audit = du.curriculum.LabelAudit(size)
    record = audit.init()
    for rows in np.arange(size).reshape(-1, BATCH_SIZE):
        loss, summary = learner.train(tokens[rows], labels[rows])
        record = audit.update(record, summary, labels[rows], rows)
        if rows[0] == 0:
            print(f"First loss {loss:.5f}  transformers' own {own:.5f}")
    report("After", learner, tokens[size:], labels[size:])

    verdict = audit.compute(record)
    for kind in ("suspects", "too_easy"):
        for i in verdict[kind]:
            print(f"{kind} {i}: {documents[i][:70]}")


if __name__ == "__main__":
    main()
