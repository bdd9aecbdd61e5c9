"""Pretrained models from Hugging Face, fine-tuned on the paragraphs of Python's language reference."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Sample = dict[str, Any]

MAX_TOKENS = 128
_IGNORED = -100
_DISTILBERT = "distilbert/distilbert-base-uncased"
_T5 = "google-t5/t5-small"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@dataclass
class TextWorkload:
    """A model with tokenised samples of differing lengths, of which a worker's batch has `size`.

    `collate` pads samples to the longest of them.
    """

    model: nn.Module
    samples: list[Sample]
    collate: Callable[[list[Sample]], Mapping[str, Tensor]]
    size: int

    def __post_init__(self) -> None:
        self.model.train()
        random.Random(0).shuffle(self.samples)

    def loss(self, model: Callable[..., Any], batch: Mapping[str, Tensor]) -> Tensor:
        """The loss that the model, or a wrapper of it, computes for a padded batch."""
        return model(**batch).loss

    def optimizers(self, *, fused: bool = False) -> list[Optimizer]:
        """AdamW, on the parameters that are not frozen."""
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return [torch.optim.AdamW(trained, lr=5e-5, fused=fused or None)]

    def joint_batch(self, step: int, workers: int) -> list[Sample]:
        """The samples of a step. After the last sample the first comes again."""
        size = self.size * workers
        return [self.samples[index % len(self.samples)] for index in range(step * size, (step + 1) * size)]

    def warm_up_batch(self, step: int, workers: int) -> list[Sample]:
        """A joint batch: short in the first step, and later with a longest sample in each worker's part.

        The first step only has to make the optimizer's state. The next grows the heap to its full size.
        """
        ordered = sorted(self.samples, key=lambda sample: len(sample["input_ids"]))
        if step == 0:
            return ordered[len(ordered) // 10 :][: self.size * workers]
        batch = self.joint_batch(step, workers)
        batch[:: self.size] = ordered[-workers:]
        return batch

    def grouped_batch(self, step: int, workers: int) -> list[Sample]:
        """The batch of a length-grouped sampler that has most nearly as many tokens as `joint_batch`.

        That sampler's batches range from very short to very long, so a few in a row would not be typical.
        """
        from transformers.trainer_pt_utils import LengthGroupedSampler

        size = self.size * workers
        sampler = LengthGroupedSampler(
            size, lengths=lengths(self.samples), generator=torch.Generator().manual_seed(0)
        )
        ordered = [self.samples[index] for index in sampler]
        batches = [ordered[start : start + size] for start in range(0, len(ordered) - size + 1, size)]
        tokens = sum(lengths(self.joint_batch(step, workers)))
        return min(batches, key=lambda batch: abs(sum(lengths(batch)) - tokens))


def lengths(samples: Sequence[Sample]) -> list[int]:
    """The number of tokens in each sample."""
    return [len(sample["input_ids"]) for sample in samples]


def paragraphs() -> list[str]:
    """The paragraphs of the language reference that comes with this Python."""
    found = (part.strip() for name in sorted(topics) for part in topics[name].split("\n\n"))
    return list(filter(None, found))


def _transformers() -> Any:
    """The module, without the reports and progress bars that every rank would print."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _tokenise(tokenizer: Any) -> list[list[int]]:
    return tokenizer(paragraphs(), truncation=True, max_length=MAX_TOKENS)["input_ids"]


def _sample(ids: list[int], labels: int | list[int]) -> Sample:
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def continuations(texts: Sequence[list[int]]) -> list[Sample]:
    """Samples in which every token is predicted."""
    return [_sample(ids, ids) for ids in texts]


def answers(texts: Sequence[list[int]]) -> list[Sample]:
    """Samples in which each text is a prompt, whose labels are masked, and the next text is its answer."""
    samples = []
    for text, following in pairwise(texts):
        prompt = text[: MAX_TOKENS // 2]
        answer = following[: MAX_TOKENS - len(prompt)]
        samples.append(_sample(prompt + answer, [_IGNORED] * len(prompt) + answer))
    return samples


def _distilbert() -> TextWorkload:
    """A classifier of whether a paragraph ends a sentence."""
    transformers = _transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(_DISTILBERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
    labels = [int(text.endswith(".")) for text in paragraphs()]
    samples = list(map(_sample, _tokenise(tokenizer), labels))
    return TextWorkload(model, samples, transformers.DataCollatorWithPadding(tokenizer), 8)


def _language_model(
    name: str, samples: Callable[[list[list[int]]], list[Sample]] = continuations, dtype: Any = "auto"
) -> TextWorkload:
    transformers = _transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False)
    model.loss_type = "ForCausalLM"  # Left unset, as GPT-2 has it, its warning splits a compiled graph.
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_IGNORED)
    return TextWorkload(model, samples(_tokenise(tokenizer)), collate, 4)


def _t5() -> TextWorkload:
    """An encoder and decoder that learn to repeat a paragraph, which costs what translating it would."""
    transformers = _transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(_T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(_T5, use_cache=False)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=_IGNORED)
    return TextWorkload(model, continuations(_tokenise(tokenizer)), collate, 8)


def _lora() -> TextWorkload:
    from peft import LoraConfig, get_peft_model

    workload = _language_model(_SMOLLM2, answers)
    config = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05)
    workload.model = get_peft_model(workload.model, config).train()
    return workload


PRETRAINED: dict[str, Callable[[], TextWorkload]] = {
    "distilbert": _distilbert,
    "distilgpt2": partial(_language_model, "distilbert/distilgpt2"),
    "smollm2": partial(_language_model, _SMOLLM2),
    "smollm2-fp32": partial(_language_model, _SMOLLM2, dtype=torch.float32),
    "smollm2-lora": _lora,
    "t5": _t5,
}
