"""Fine-tuning a text classifier, from a bucket and to a bucket. Kill it, and run it again.

    python train.py s3://bucket/reviews s3://bucket/runs/reviews

The data is JSON Lines, each with a "text" and a "label" that counts from 0. The model is a name on
the Hugging Face Hub, or a URI. It needs `pip install '.[transformers]'`.
"""

import argparse
import json

import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torchbucket as tb
from torchbucket.integrations.transformers import Trainer, from_pretrained


class Encode:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, line):
        row = json.load(line)
        tokens = self.tokenizer(row["text"], truncation=True, max_length=128)
        return {**tokens, "labels": row["label"]}


def load(kind, name, **options):
    if "://" in name:
        return from_pretrained(kind, name, **options)
    return kind.from_pretrained(name, **options)


def accuracy(results):
    return {"accuracy": float((results.predictions.argmax(1) == results.label_ids).mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--labels", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = load(AutoTokenizer, options.model)
    model = load(AutoModelForSequenceClassification, options.model, num_labels=options.labels)
    lines = tb.ObjectDataset.from_lines(options.data, transform=Encode(tokenizer))
    train, valid = lines.split(0.9, 0.1)
    args = transformers.TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=16,
        eval_strategy="steps",
        eval_steps=options.save_every,
        save_steps=options.save_every,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="accuracy",
        report_to=[],
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=valid,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    print(f"The model in {options.output} is that of {trainer.state.best_model_checkpoint}")


if __name__ == "__main__":
    main()
