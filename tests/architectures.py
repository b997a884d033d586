"""Architectures of Transformers, from small configs and with random weights."""

import torch
import transformers

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = LAYERS | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
BART = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
WAVE = LAYERS | {
    "conv_dim": (8, 8),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def text(batch):
    length = 4 + batch
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(3, 64, (batch, length)), "attention_mask": mask}


def answer(batch):
    return {"decoder_input_ids": torch.randint(3, 64, (batch, 3))}


def translation(batch):
    return text(batch) | answer(batch)


def image(batch):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def wave(batch):
    return {"input_values": torch.randn(batch, 100 * batch)}


def speech(batch):
    return {"input_features": torch.randn(batch, 8, 20)} | answer(batch)


def spectrogram(batch):
    return {"input_values": torch.randn(batch, 36, 16)}


ARCHITECTURES = {
    "albert": (text, TEXT | {"embedding_size": 16}),
    "bert": (text, TEXT),
    "bloom": (text, TEXT),
    "convbert": (text, TEXT | {"embedding_size": 32}),
    "deberta-v2": (text, TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "distilbert": (text, TEXT | {"hidden_dim": 48}),
    "electra": (text, TEXT | {"embedding_size": 16}),
    "falcon": (text, TEXT),
    "gemma": (text, GROUPED),
    "gemma2": (text, GROUPED),
    "gpt2": (text, TEXT),
    "gpt_neox": (text, TEXT),
    "gptj": (text, TEXT | {"rotary_dim": 4}),
    "llama": (text, GROUPED),
    "mamba": (text, TEXT | {"state_size": 4}),
    "mistral": (text, GROUPED),
    "modernbert": (text, TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "mpnet": (text, TEXT),
    "olmo2": (text, GROUPED),
    "opt": (text, TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "phi": (text, TEXT),
    "phi3": (text, GROUPED),
    "qwen2": (text, GROUPED),
    "qwen3": (text, GROUPED),
    "roberta": (text, TEXT),
    "granitemoe": (text, EXPERTS | {"num_local_experts": 4}),
    "mixtral": (text, EXPERTS | {"num_local_experts": 4}),
    "olmoe": (text, EXPERTS | {"num_experts": 4}),
    "qwen3_moe": (text, EXPERTS | {"num_experts": 4}),
    "bart": (translation, BART),
    "marian": (translation, BART),
    "mt5": (translation, T5),
    "pegasus": (translation, BART),
    "t5": (translation, T5),
    "beit": (image, VISION),
    "clip_vision_model": (image, VISION),
    "convnext": (image, STAGES | {"num_stages": 2}),
    "dinov2": (image, VISION),
    "mobilenet_v2": (image, {"depth_multiplier": 0.25, "image_size": 32}),
    "resnet": (image, STAGES | {"embedding_size": 8}),
    "swin": (image, {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}),
    "vit": (image, VISION),
    "audio-spectrogram-transformer": (spectrogram, LAYERS | {"max_length": 36, "num_mel_bins": 16}),
    "hubert": (wave, WAVE),
    "wav2vec2": (wave, WAVE),
    "whisper": (speech, BART | {"num_mel_bins": 8, "max_source_positions": 10}),
}


def build(name):
    """A model in eval mode, and what makes its inputs for a given batch size."""
    make_inputs, settings = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **settings)
    return transformers.AutoModel.from_config(config).eval(), make_inputs
