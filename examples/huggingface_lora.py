"""A `Trainer` fine-tunes MiniLM with LoRA, to tell which module of Python's library a docstring comes from.

Needs `pip install transformers accelerate peft`, and fetches 90 MB. It knows nothing of steepest.

steepest compare --command "python examples/huggingface_lora.py" --score eval_loss --minimize -o soap --runs 25
"""

import argparse
import importlib
import inspect
import random

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["decimal", "logging", "mailbox", "pathlib", "tarfile"]

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--output-dir", default="minilm-lora")
args = parser.parse_args()


def summaries(module):
    """The first lines of the docstrings of a module's functions, classes and methods."""
    members = list(vars(importlib.import_module(module)).values())
    members += [member for owner in members if inspect.isclass(owner) for member in vars(owner).values()]
    return sorted({text.splitlines()[0] for member in members if callable(member) and (text := inspect.getdoc(member))})


set_seed(42)
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
labels = {text: label for label, module in enumerate(MODULES) for text in summaries(module)}
examples = [{**tokenizer(text, truncation=True, max_length=24), "label": label} for text, label in labels.items()]
random.shuffle(examples)

model = AutoModelForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=len(MODULES))
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))
settings = TrainingArguments(
    args.output_dir,
    max_steps=args.steps,
    learning_rate=2e-3,
    warmup_steps=max(1, args.steps // 10),
    weight_decay=0.01,
    per_device_train_batch_size=16,
    eval_strategy="steps",
    eval_steps=max(3, args.steps // 4),
    disable_tqdm=True,
)
Trainer(model, settings, train_dataset=examples[96:], eval_dataset=examples[:96], processing_class=tokenizer).train()
