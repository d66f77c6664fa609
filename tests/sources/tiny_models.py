"""Encoders with a few random weights, saved as Hugging Face and sentence-transformers save theirs."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cold", "soup", "dogs", "bark", "topic"]
SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def _save_with_seeded_weights(net, directory, seed):
    """Save `net` with weights that do not depend on how a library initializes or names them in memory."""
    net.save_pretrained(directory)
    rng = np.random.RandomState(seed)
    path = directory / "model.safetensors"
    shapes = {name: weights.shape for name, weights in sorted(load_file(path).items())}
    save_file({name: torch.tensor(rng.normal(0, 0.7, shape)).float() for name, shape in shapes.items()}, path)
    return type(net).from_pretrained(directory)


def save_bert(directory, seed=0, class_name="BertModel"):
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}, model_max_length=8).save_pretrained(
        directory
    )
    return _save_with_seeded_weights(
        getattr(transformers, class_name)(transformers.BertConfig(vocab_size=len(WORDS), **SIZES)), directory, seed
    )


def save_sentence_model(directory, normalize):
    """Six tokens at most, after the prompt "topic"; the first token's state, then a dense layer."""
    net = save_bert(directory)
    dense = torch.tensor([[1.0, 2, 0, -1], [0, 1, -3, 1]])
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{class_name}"}
            for index, (path, class_name) in enumerate(list(modules.items())[: 4 if normalize else 3])
        ],
        "sentence_bert_config.json": {"max_seq_length": 6},
        "config_sentence_transformers.json": {"prompts": {"sort": "topic "}, "default_prompt_name": "sort"},
        "1_Pooling/config.json": {"word_embedding_dimension": 4, "pooling_mode_cls_token": True},
        "2_Dense/config.json": {
            "in_features": 4,
            "out_features": 2,
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        },
    }
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(content))
    save_file({"linear.weight": dense}, directory / "2_Dense/model.safetensors")
    return net, dense


def save_ast(directory):
    """Its window is one second."""
    transformers.ASTFeatureExtractor(num_mel_bins=16, max_length=100).save_pretrained(directory)
    _save_with_seeded_weights(
        transformers.ASTModel(transformers.ASTConfig(num_mel_bins=16, max_length=100, **SIZES)), directory, 0
    )


def _build_and_save(class_name, config, directory):
    torch.manual_seed(0)
    net = getattr(transformers, class_name)(config).eval()
    net.save_pretrained(directory)
    return net


def _save_image_processor(directory):
    config = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    config |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (directory / "preprocessor_config.json").write_text(json.dumps(config))


def save_resnet(directory):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    net = _build_and_save("ResNetModel", config, directory)
    _save_image_processor(directory)
    return net


def save_vit(directory):
    sizes = SIZES | {"num_hidden_layers": 2, "initializer_range": 0.3}
    net = _build_and_save("ViTModel", transformers.ViTConfig(image_size=32, patch_size=8, **sizes), directory)
    _save_image_processor(directory)
    return net


def save_whisper(directory):
    """Its window is one second."""
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained(directory)
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 4, "max_source_positions": 50}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(vocab_size=4, num_mel_bins=16, init_std=0.2, **sizes, **tokens)
    return _build_and_save("WhisperModel", config, directory).encoder


def save_wav2vec2(directory, stable=False):
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    sizes = SIZES | {"num_hidden_layers": 2, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 2}
    norms = {"do_stable_layer_norm": stable, "feat_extract_norm": "layer" if stable else "group"}
    return _build_and_save(
        "Wav2Vec2Model", transformers.Wav2Vec2Config(initializer_range=0.3, **sizes, **norms), directory
    )
