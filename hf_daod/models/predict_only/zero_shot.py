"""Detectors that are prompted with class names. Their labels are places among those names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hf_daod.core.boxes import to_corners
from hf_daod.core.errors import UserError
from hf_daod.models.predict_only.stock_detector import StockDetector

_MARKS = 2  # tokens: a tokenizer puts one before a text and one behind it


class ZeroShot(StockDetector):
    def __init__(self, stock: Any, processor: Any, classes: Sequence[str]) -> None:
        super().__init__(stock, processor.image_processor, classes)
        self.processor, self.tokenizer = processor, processor.tokenizer
        # Datasets write traffic_light. For Grounding DINO, a full stop or a question mark would end the phrase.
        self.phrases = [" ".join(re.sub(r"[_.?]", " ", name).lower().split()) for name in classes]

    def _label_of(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def prompted_with(self, classes: Sequence[str]) -> Self:
        """Another detector with the same weights."""
        return type(self)(self.stock, self.processor, classes)

    def _tokens(self, most: int) -> list[list[int]]:
        """Of each phrase, without marks."""
        phrases = self.tokenizer(self.phrases, add_special_tokens=False)["input_ids"]
        for name, tokens in zip(self.classes, phrases, strict=True):
            if not tokens or self.tokenizer.unk_token_id in tokens:
                raise UserError(
                    f"The tokenizer of this {self.title} can't read the class name {name!r}. "
                    "Use plain English words, and check that the model has its tokenizer's files."
                )
            if len(tokens) > most:
                raise UserError(
                    f"The class name {name!r} has {len(tokens)} tokens, and {self.title} reads {most}. Shorten it."
                )
        return phrases


class Owl(ZeroShot):
    """Reads each name as a text of its own."""

    def __init__(self, stock: Any, processor: Any, classes: Sequence[str]) -> None:
        super().__init__(stock, processor, classes)
        self._tokens(stock.config.text_config.max_position_embeddings - _MARKS)
        self._texts = self.tokenizer(self.phrases, padding=True, return_tensors="pt")

    def _found(self, inputs: dict[str, Tensor], extents: Tensor) -> list[dict[str, Tensor]]:
        texts = {
            key: self._texts[key].repeat(len(extents), 1).to(self.device) for key in ("input_ids", "attention_mask")
        }
        return super()._found(inputs | texts, extents)


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]  # of "[CLS] car. traffic light. [SEP]"
    spans: dict[int, slice]  # where each label's phrase lies in them


class GroundingDino(ZeroShot):
    """Reads many names as one text, and scores each of its tokens.

    The stock post-processing gives the words that pass a threshold, such as "light" or "car truck". Here a class has
    the mean score of its own tokens, as in the authors' evaluation. Names that don't fit go into further prompts.
    """

    def __init__(self, stock: Any, processor: Any, classes: Sequence[str]) -> None:
        super().__init__(stock, processor, classes)
        tokenizer, limit = self.tokenizer, stock.config.max_text_len
        self._prompts: list[_Prompt] = []
        for label, phrase in enumerate(self._tokens(limit - _MARKS - 1)):
            if not self._prompts or len(self._prompts[-1].tokens) + len(phrase) + 1 > limit:
                self._prompts.append(_Prompt([tokenizer.cls_token_id, tokenizer.sep_token_id], {}))
            prompt = self._prompts[-1]
            start = len(prompt.tokens) - 1
            prompt.spans[label] = slice(start, start + len(phrase))
            prompt.tokens[start:start] = [*phrase, tokenizer.convert_tokens_to_ids(".")]

    def _found(self, inputs: dict[str, Tensor], extents: Tensor) -> list[dict[str, Tensor]]:
        answers = [self._answer(prompt, inputs) for prompt in self._prompts]
        boxes, labels, scores = (torch.cat(parts, 1) for parts in zip(*answers, strict=True))
        boxes = to_corners(boxes) * extents.flip(1).repeat(1, 2)[:, None]
        return [{"boxes": boxes[i], "labels": labels[i], "scores": scores[i]} for i in range(len(extents))]

    def _answer(self, prompt: _Prompt, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's relative box, best label and score: (images, queries, ...)."""
        tokens = torch.tensor([prompt.tokens] * len(inputs["pixel_values"]), device=self.device)
        output = self.stock(**inputs, input_ids=tokens)
        by_token = output.logits.sigmoid()
        scores, places = torch.stack([by_token[..., span].mean(-1) for span in prompt.spans.values()], -1).max(-1)
        return output.pred_boxes, places + min(prompt.spans), scores


class OmDetTurbo(ZeroShot):
    """Reads each name as a text of its own, and a task that lists them."""

    def __init__(self, stock: Any, processor: Any, classes: Sequence[str]) -> None:
        super().__init__(stock, processor, classes)
        self._tokens(stock.config.text_config.max_position_embeddings - _MARKS)
        texts = processor(torch.zeros(3, 32, 32, dtype=torch.uint8), self.phrases, return_tensors="pt")
        self._texts = {key: value for key, value in texts.items() if not key.startswith("pixel_")}

    def _found(self, inputs: dict[str, Tensor], extents: Tensor) -> list[dict[str, Tensor]]:
        texts = {key: torch.cat([value] * len(extents)).to(self.device) for key, value in self._texts.items()}
        output = self.stock(**inputs, **texts)
        return self.processor.post_process_grounded_object_detection(output, threshold=0, target_sizes=extents)


# By transformers' model type.
ZERO_SHOT: dict[str, type[ZeroShot]] = {
    "owlvit": Owl,
    "owlv2": Owl,
    "grounding-dino": GroundingDino,
    "mm-grounding-dino": GroundingDino,
    "omdet-turbo": OmDetTurbo,
}
