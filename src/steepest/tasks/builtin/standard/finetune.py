"""A pretrained encoder, fine-tuned to tell which of tinyshakespeare's most talkative characters says a passage."""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.tasks.builtin.shakespeare import read_plays
from steepest.tasks.builtin.standard.data import split_off
from steepest.tasks.task import Task

ENCODER, SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "google/bert_uncased_L-2_H-128_A-2"
SPEAKERS, TOKENS = 10, 24


class Classifier(nn.Module):
    """A copy of a pretrained encoder, whose mean output a linear layer turns into a logit for each speaker."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder).train(), nn.Linear(encoder.config.hidden_size, SPEAKERS)

    def forward(self, passages: Tensor) -> Tensor:
        return self.head(self.encoder(passages).last_hidden_state.mean(1))


def pretrained(small: bool) -> tuple[Any, Any]:
    """Load the tokenizer and the encoder from Hugging Face: BERT-Tiny if `small`, and otherwise MiniLM."""
    name = SMALL_ENCODER if small else ENCODER
    try:
        from transformers import AutoTokenizer, BertModel, logging
    except ImportError:
        raise SteepestError("The standard suite needs steepest's standard extra: `pip install transformers`.") from None
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Otherwise it lists the heads that are left out.
    try:
        return AutoTokenizer.from_pretrained(name), BertModel.from_pretrained(name, add_pooling_layer=False)
    except OSError as error:
        raise SteepestError(f"Cannot load the encoder {name} from Hugging Face. {error}") from error
    finally:
        logging.set_verbosity(verbosity)


def passages(text: str, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Cut all that each speaker says into passages of one length, so that none needs padding."""
    said: dict[str, str] = defaultdict(str)
    for speaker, _, speech in (paragraph.strip().partition(":\n") for paragraph in text.split("\n\n")):
        said[speaker] += f"{speech}\n"
    longest = sorted(said.values(), key=len)[-SPEAKERS:]
    tokens = tokenizer(longest, add_special_tokens=False, verbose=False).input_ids
    rows = [torch.tensor(speech).unfold(0, TOKENS - 2, TOKENS - 2) for speech in tokens]
    inputs = nn.functional.pad(torch.cat(rows), (1, 1), value=tokenizer.sep_token_id)
    inputs[:, 0] = tokenizer.cls_token_id
    return inputs, torch.cat([torch.full((len(own),), label) for label, own in enumerate(rows)])


@torch.no_grad()
def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    (tokenizer, encoder), (text, notes) = pretrained(small), read_plays()
    inputs, labels = passages(text, tokenizer)
    if small:  # Only the top layer learns, so the outputs of those below are computed once.
        top = copy.deepcopy(encoder.encoder)
        del top.layer[:-1], encoder.encoder.layer[-1]
        inputs, encoder = encoder(inputs).last_hidden_state, top
    return Task(
        partial(Classifier, encoder),
        *split_off((inputs, labels), len(labels) // 10, len(labels) // 5),
        loss=nn.functional.cross_entropy,
        epochs=1 if small else 3,
        batch_size=24,
        clip=1.0,
        name="finetune",
        notes=notes,
    )
