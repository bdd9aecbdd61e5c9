"""Small models of Hugging Face's architectures, each with its own loss, and padded batches for them.

`build(name)` gives the model, a list of samples, and their collate function. The loss is
`model(**collate(samples)).loss`. Dropout and other random layers are off.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 40
PAD, BOS, EOS = 0, 1, 2
IGNORED = -100


class Architecture(NamedTuple):
    model: nn.Module
    samples: list[dict]
    collate: Callable[[list[dict]], dict]


def collate(samples):
    """Pads each tensor to the longest of the batch."""
    batch = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        if key in ("mask_labels", "class_labels") or isinstance(first, dict):
            batch[key] = values
        elif first.dim():
            batch[key] = pad_sequence(values, True, IGNORED if key == "labels" else PAD)
        else:
            batch[key] = torch.stack(values)
    return batch


def _between(low, high):
    return int(torch.randint(low, high + 1, ()))


def _text(low=5, high=12):
    ids = torch.randint(3, VOCABULARY, (_between(low, high),))
    ids[-1] = EOS
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def causal():
    text = _text()
    return {**text, "labels": text["input_ids"].clone()}


def masked():
    text = _text()
    is_label = torch.rand(len(text["input_ids"])) < 0.3
    is_label[1] = True
    return {**text, "labels": text["input_ids"].where(is_label, IGNORED)}


def classified():
    return {**_text(), "labels": torch.randint(3, ())}


def tagged():
    text = _text()
    return {**text, "labels": torch.randint(3, text["input_ids"].shape)}


def answered():
    span = {"start_positions": torch.randint(3, ()), "end_positions": torch.randint(2, 5, ())}
    return {**_text(), **span}


def choices():
    ids = torch.randint(3, VOCABULARY, (3, 7))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.randint(3, ())}


def translated():
    return {**_text(), "labels": _text(3, 8)["input_ids"]}


def image():
    return {"pixel_values": torch.randn(3, 32, 32), "labels": torch.randint(3, ())}


def segmented():
    labels = torch.randint(3, (32, 32))
    return {"pixel_values": torch.randn(3, 32, 32), "labels": labels.where(torch.rand(32, 32) < 0.8, 255)}


def masked_image():
    return {"pixel_values": torch.randn(3, 32, 32), "bool_masked_pos": torch.rand(16) < 0.5}


def noised_image():
    return {"pixel_values": torch.randn(3, 32, 32), "noise": torch.rand(16)}


def video():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.randint(3, ())}


def captioned():
    return {"pixel_values": torch.randn(3, 32, 32), **causal()}


def image_in_text():
    sample = causal()
    sample["input_ids"][:4] = BOS
    return {"pixel_values": torch.randn(3, 32, 32), **sample}


def _sound():
    values = torch.randn(_between(300, 400))
    return {"input_values": values, "attention_mask": torch.ones(len(values), dtype=torch.long)}


def transcribed():
    return {**_sound(), "labels": _text(2, 4)["input_ids"]}


def classified_sound():
    return {**_sound(), "labels": torch.randint(3, ())}


def whispered():
    return {"input_features": torch.randn(8, 20), "labels": _text(3, 8)["input_ids"]}


def spoken():
    features = torch.randn(_between(12, 20), 8)
    mask = torch.ones(len(features), dtype=torch.long)
    return {"input_features": features, "attention_mask": mask, "labels": _text(3, 8)["input_ids"]}


def spectrogram():
    return {"input_values": torch.randn(24, 16), "labels": torch.randint(3, ())}


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_ENCODER = {**_TOKENS, **_LAYERS, "num_labels": 3}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 8}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.05}
_T5 = {
    **_TOKENS,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_BART = {
    **_TOKENS,
    "d_model": 16,
    "decoder_start_token_id": BOS,
    **{
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
}
_VIT = {**_LAYERS, "image_size": 32, "patch_size": 8, "num_labels": 3}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 3}
_WAV = {
    **_ENCODER,
    "conv_dim": (8, 8),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
    "feat_extract_norm": "layer",
}

# By a softmax over positions, by the last token, and by group norm.
READING_PADDING = ("distilbert", "xlnet", "wav2vec2")

# Each with its class, its configuration, and the function that draws a sample.
ARCHITECTURES = {
    "bert": ("BertForMaskedLM", _ENCODER, masked),
    "roberta": ("RobertaForSequenceClassification", _ENCODER, classified),
    "distilbert": (
        "DistilBertForQuestionAnswering",
        {**_TOKENS, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
        answered,
    ),
    "albert": ("AlbertForMultipleChoice", {**_ENCODER, "embedding_size": 8}, choices),
    "electra": ("ElectraForTokenClassification", {**_ENCODER, "embedding_size": 8}, tagged),
    "deberta_v2": (
        "DebertaV2ForSequenceClassification",
        {**_ENCODER, "relative_attention": True, "pooler_hidden_size": 16, "pos_att_type": ["c2p", "p2c"]},
        classified,
    ),
    "modernbert": (
        "ModernBertForMaskedLM",
        {**_ENCODER, "cls_token_id": BOS, "sep_token_id": EOS, "sparse_prediction": True},
        masked,
    ),
    "longformer": ("LongformerForSequenceClassification", {**_ENCODER, "attention_window": 4}, classified),
    "xlnet": (
        "XLNetForSequenceClassification",
        {**_TOKENS, "d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 24, "num_labels": 3},
        classified,
    ),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2}, causal),
    "gpt_neox": ("GPTNeoXForSequenceClassification", _ENCODER, classified),
    "opt": ("OPTForCausalLM", {**_ENCODER, "ffn_dim": 24, "word_embed_proj_dim": 16}, causal),
    "bloom": ("BloomForCausalLM", {**_TOKENS, "hidden_size": 16, "n_layer": 2, "n_head": 2}, causal),
    "llama": ("LlamaForCausalLM", _DECODER, causal),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "sliding_window": 4}, causal),
    "mamba": (
        "MambaForCausalLM",
        {**_TOKENS, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
        causal,
    ),
    "mixtral": ("MixtralForCausalLM", {**_EXPERTS, "num_local_experts": 4}, causal),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {
            **_EXPERTS,
            "num_experts": 4,
            "moe_intermediate_size": 8,
            "shared_expert_intermediate_size": 8,
            "experts_implementation": "eager",
        },
        causal,
    ),
    "olmoe": (
        "OlmoeForCausalLM",
        {**_EXPERTS, "num_experts": 4, "experts_implementation": "batched_mm"},
        causal,
    ),
    "granitemoe": ("GraniteMoeForCausalLM", {**_EXPERTS, "num_local_experts": 4}, causal),
    "switch": (
        "SwitchTransformersForConditionalGeneration",
        {
            **_T5,
            "num_decoder_layers": 2,
            "num_experts": 3,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
        translated,
    ),
    "t5": ("T5ForConditionalGeneration", _T5, translated),
    "bart": ("BartForSequenceClassification", {**_BART, "num_labels": 3}, classified),
    "mbart": ("MBartForConditionalGeneration", _BART, translated),
    "m2m100": ("M2M100ForConditionalGeneration", _BART, translated),
    "pegasus": ("PegasusForConditionalGeneration", _BART, translated),
    "vit": ("ViTForImageClassification", _VIT, image),
    "deit": ("DeiTForMaskedImageModeling", {**_VIT, "encoder_stride": 8}, masked_image),
    "vit_mae": (
        "ViTMAEForPreTraining",
        {
            **_VIT,
            "decoder_hidden_size": 16,
            "decoder_num_hidden_layers": 1,
            "decoder_num_attention_heads": 2,
            "decoder_intermediate_size": 24,
            "norm_pix_loss": True,
        },
        noised_image,
    ),
    "dinov2": ("Dinov2ForImageClassification", _VIT, image),
    "swin": (
        "SwinForImageClassification",
        {
            "image_size": 32,
            "embed_dim": 8,
            "depths": [2, 2],
            "num_heads": [2, 2],
            "window_size": 2,
            "num_labels": 3,
        },
        image,
    ),
    "convnext": ("ConvNextV2ForImageClassification", {**_STAGES, "num_stages": 2}, image),
    "resnet": ("ResNetForImageClassification", {**_STAGES, "embedding_size": 8}, image),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {
            **_STAGES,
            "num_encoder_blocks": 2,
            "sr_ratios": [2, 1],
            "num_attention_heads": [1, 2],
            "decoder_hidden_size": 8,
        },
        segmented,
    ),
    "timesformer": ("TimesformerForVideoClassification", {**_VIT, "num_frames": 2}, video),
    "git": ("GitForCausalLM", {**_ENCODER, "vision_config": _VIT}, captioned),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {**_DECODER, "model_type": "llama"},
            "vision_config": {**_VIT, "patch_size": 16, "model_type": "clip_vision_model"},
            "image_token_index": BOS,
        },
        image_in_text,
    ),
    "wav2vec2": (
        "Wav2Vec2ForCTC",
        {**_WAV, "ctc_loss_reduction": "mean", "feat_extract_norm": "group"},
        transcribed,
    ),
    "hubert": ("HubertForSequenceClassification", {**_WAV, "classifier_proj_size": 8}, classified_sound),
    "wavlm": ("WavLMForCTC", _WAV, transcribed),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**_BART, "num_mel_bins": 8, "max_source_positions": 10},
        whispered,
    ),
    "speech2text": (
        "Speech2TextForConditionalGeneration",
        {**_BART, "input_feat_per_channel": 8, "conv_channels": 8},
        spoken,
    ),
    "ast": (
        "ASTForAudioClassification",
        {**_VIT, "max_length": 24, "num_mel_bins": 16, "frequency_stride": 8, "time_stride": 8},
        spectrogram,
    ),
}

_RANDOM_SETTINGS = ("drop", "jitter")


def build(name, samples=12):
    """The architecture of this name, the same in every process. It resets PyTorch's seed."""
    import transformers

    class_name, settings, draw = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    config = model_class.config_class(**settings)
    _turn_off_randomness(config)
    return Architecture(model_class(config).train(), [draw() for _ in range(samples)], collate)


def _turn_off_randomness(config):
    for key, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            _turn_off_randomness(value)
        elif isinstance(value, float) and any(word in key for word in _RANDOM_SETTINGS):
            setattr(config, key, 0.0)
