"""Folders of tiny random detectors that can't be trained, each with its stock processor."""

import string

import torch
import transformers as tf

from hf_daod.models.parts.class_heads import label_fields
from tests.kernels import detectors
from tests.runs import CLASSES

BLOCKS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP_TEXT = BLOCKS | {"vocab_size": 59, "bos_token_id": 57, "eos_token_id": 58}
SQUARE, BY_SIDES = {"height": 64, "width": 64}, {"shortest_edge": 64, "longest_edge": 128}
WORDS = ["car", "race", "traffic", "light", "sign", "bus"]
SWIN = {"embed_dim": 8, "depths": [1] * 3, "num_heads": [1] * 3, "window_size": 2, "out_indices": [1, 2, 3]}


def clip_tokenizer():
    """Each letter is a token."""
    letters = [letter + end for letter in string.ascii_lowercase + ".," for end in ("", "</w>")]
    tokens = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: place for place, token in enumerate(tokens)}
    return tf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)


def bert_tokenizer():
    """Grounding DINO knows the marks and the full stop by their places in BERT's vocabulary."""
    known = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."} | dict(enumerate(WORDS, 1))
    return tf.BertTokenizer(vocab={known.get(place, f"[unused{place}]"): place for place in range(1030)})


def _yolos():
    config = tf.YolosConfig(**BLOCKS, image_size=[64, 64], num_detection_tokens=6, **label_fields(CLASSES))
    return tf.YolosForObjectDetection(config), tf.YolosImageProcessor(size=BY_SIDES)


def _table_transformer():
    options = detectors.DECODER | detectors.ENCODER | label_fields(CLASSES)
    config = tf.TableTransformerConfig(backbone_config=tf.ResNetConfig(**detectors.RESNET), **options)
    return tf.TableTransformerForObjectDetection(config), tf.DetrImageProcessor(size=BY_SIDES)


def _deimv2():
    return detectors.tiny_detector("deimv2", **label_fields(CLASSES)), tf.RTDetrImageProcessor(size=SQUARE)


def _owl(name):
    config = getattr(tf, f"{name}Config")(
        text_config=CLIP_TEXT, vision_config=BLOCKS | {"image_size": 64, "patch_size": 16}, projection_dim=16
    )
    processor = getattr(tf, f"{name}Processor")(getattr(tf, f"{name}ImageProcessor")(size=SQUARE), clip_tokenizer())
    return getattr(tf, f"{name}ForObjectDetection")(config), processor


def _grounding_dino(name):
    config = getattr(tf, f"{name}Config")(
        backbone_config=tf.SwinConfig(**SWIN),
        text_config={"model_type": "bert", "vocab_size": 1030, **BLOCKS},
        **detectors.DECODER | detectors.OPTIONS["deformable_detr"][2],
        max_text_len=12,
    )
    processor = tf.GroundingDinoProcessor(tf.GroundingDinoImageProcessor(size=BY_SIDES), bert_tokenizer())
    return getattr(tf, f"{name}ForObjectDetection")(config), processor


def _omdet_turbo():
    """It only takes a backbone of timm, so this one has the whole Swin-T."""
    text = CLIP_TEXT | {"model_type": "clip_text_model"}
    widths = ("d_model", "encoder_hidden_dim", "decoder_hidden_dim")
    config = tf.OmDetTurboConfig(
        text_config=text,
        **dict.fromkeys((*widths, "encoder_dim_feedforward", "decoder_dim_feedforward", "task_encoder_hidden_dim"), 32),
        vision_features_channels=[32] * 3,
        text_projection_in_dim=16,
        text_projection_out_dim=16,
        class_embed_dim=16,
        decoder_num_layers=1,
        decoder_num_heads=4,
        decoder_num_points=2,
        num_queries=6,
        image_size=64,
    )
    processor = tf.OmDetTurboProcessor(tf.DetrImageProcessor(size=SQUARE, do_pad=False), clip_tokenizer())
    return tf.OmDetTurboForObjectDetection(config), processor


MAKERS = {
    "yolos": _yolos,
    "table-transformer": _table_transformer,
    "deimv2": _deimv2,
    "owlvit": lambda: _owl("OwlViT"),
    "owlv2": lambda: _owl("Owlv2"),
    "grounding-dino": lambda: _grounding_dino("GroundingDino"),
    "mm-grounding-dino": lambda: _grounding_dino("MMGroundingDino"),
    "omdet-turbo": _omdet_turbo,
}


def write_other(kind, folder, **processor_settings):
    """Gives the stock model and its processor. With stock's initial weights, all queries would be alike."""
    torch.manual_seed(0)
    stock, processor = MAKERS[kind]()
    for name, parameter in stock.named_parameters():
        if parameter.dim() > 1 and parameter.numel():
            small = 0.1 if "logit_" in name or "layer_norm" in name else 1
            torch.nn.init.normal_(parameter, std=small * parameter[0].numel() ** -0.5)
    for name, value in processor_settings.items():
        setattr(processor, name, value)
    stock.save_pretrained(folder)
    processor.save_pretrained(folder)
    return stock.eval().requires_grad_(False), processor
