"""Tiny versions of the models that transformers 4.57 has for both torch and Flax."""

from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers

_clip = jax.numpy.clip


def _clip_by_old_names(x, min=None, max=None, *, a_min=None, a_max=None):
    """transformers' Flax T5 calls `clip` with keywords that JAX has since dropped."""
    return _clip(x, a_min if min is None else min, a_max if max is None else max)


jax.numpy.clip = _clip_by_old_names

RNG = np.random.default_rng(0)
IDS, TARGETS = RNG.integers(4, 90, (2, 7)), RNG.integers(4, 90, (2, 5))
IMAGES = RNG.normal(size=(2, 3, 32, 32)).astype(np.float32)

ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**ENCODER, "vocab_size": 99, "max_position_embeddings": 40}
VISION = {**ENCODER, "image_size": 32, "patch_size": 8}
GROUPED = {**TEXT, "num_key_value_heads": 2}
GPT = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 40}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BART = {"vocab_size": 99, "d_model": 32, "max_position_embeddings": 40, "pad_token_id": 1} | {
    f"{part}_{key}": value
    for part in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}

WORDS = {"input_ids": IDS}
TYPED_WORDS = {"input_ids": IDS, "token_type_ids": IDS % 2}
PICTURES = {"pixel_values": IMAGES}
TRANSLATION = {"input_ids": IDS, "decoder_input_ids": TARGETS}
SPEECH = {"input_features": RNG.normal(size=(2, 10, 24)).astype("f"), "decoder_input_ids": TARGETS}
WAVES = {"input_values": RNG.normal(size=(2, 200)).astype("f")}

# The class, its configuration, and its inputs.
MODELS = {
    "bert": ("BertForPreTraining", TEXT, WORDS),
    "gpt2": ("GPT2LMHeadModel", GPT, WORDS),
    "llama": ("LlamaForCausalLM", GROUPED, WORDS),
    "vit": ("ViTForImageClassification", VISION, PICTURES),
    "resnet": ("ResNetForImageClassification", STAGES, PICTURES),
    "albert": ("AlbertForMaskedLM", {**TEXT, "embedding_size": 16}, WORDS),
    "bart": ("BartForConditionalGeneration", BART, TRANSLATION),
    "beit": (
        "BeitForImageClassification",
        {**VISION, "use_relative_position_bias": True},
        PICTURES,
    ),
    "bloom": ("BloomForCausalLM", {"vocab_size": 99, "hidden_size": 32, "n_head": 4}, WORDS),
    "clip": (
        "CLIPModel",
        {"text_config": {**TEXT, "eos_token_id": 2}, "vision_config": VISION, "projection_dim": 16},
        WORDS | PICTURES,
    ),
    "dinov2": ("Dinov2Model", VISION, PICTURES),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
        WORDS,
    ),
    "electra": ("ElectraForPreTraining", {**TEXT, "embedding_size": 16}, TYPED_WORDS),
    "gemma": ("GemmaForCausalLM", {**GROUPED, "head_dim": 8}, WORDS),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        {**TEXT, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
        WORDS,
    ),
    "gptj": ("GPTJForCausalLM", {**GPT, "rotary_dim": 4}, WORDS),
    "marian": ("MarianMTModel", {**BART, "decoder_start_token_id": 1}, TRANSLATION),
    "mistral": ("MistralForCausalLM", {**GROUPED, "sliding_window": 40}, WORDS),
    "opt": ("OPTForCausalLM", {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}, WORDS),
    "pegasus": ("PegasusForConditionalGeneration", BART, TRANSLATION),
    "regnet": ("RegNetForImageClassification", {**STAGES, "groups_width": 8}, PICTURES),
    "roberta": ("RobertaForMaskedLM", TEXT, WORDS),
    "roformer": ("RoFormerForMaskedLM", TEXT, WORDS),
    "t5": ("T5ForConditionalGeneration", {**T5, "feed_forward_proj": "gated-gelu"}, TRANSLATION),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {**TEXT, "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
        | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
        WAVES,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**BART, "num_mel_bins": 10, "max_source_positions": 12, "max_target_positions": 12},
        SPEECH,
    ),
    "xglm": (
        "XGLMForCausalLM",
        {"vocab_size": 99, "d_model": 32, "ffn_dim": 48, "num_layers": 2, "attention_heads": 4},
        WORDS,
    ),
}


class Pair(NamedTuple):
    torch_model: Any
    flax_model: Any
    inputs: dict

    def torch_call(self, model, *inputs):
        return model(**dict(zip(self.inputs, inputs, strict=True)))[0]

    def flax_call(self, apply, *inputs):
        # The wrapper fills in masks and positions, and `apply` holds the variables to use.
        return self.run_flax(apply.args[0], *inputs)

    def run_flax(self, variables, *inputs):
        params = variables if "batch_stats" in variables else variables["params"]
        return self.flax_model(**dict(zip(self.inputs, inputs, strict=True)), params=params)[0]

    def arguments(self):
        """Those of `match`, after the two models and the inputs. The variables are abstract."""
        shapes = self.flax_model.params_shape_tree
        variables = shapes if "batch_stats" in shapes else {"params": shapes}
        return {"variables": variables, "torch_call": self.torch_call, "flax_call": self.flax_call}


def with_flax(name, torch_model, inputs):
    flax_class = getattr(transformers, f"Flax{name}")
    shape = {"input_shape": (1, 200)} if inputs is WAVES else {}
    flax_model = flax_class(torch_model.config, _do_init=False, **shape)
    return Pair(torch_model.eval(), flax_model, inputs)


def tiny(key, **changes):
    name, settings, inputs = MODELS[key]
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return with_flax(name, model_class(model_class.config_class(**settings | changes)), inputs)
