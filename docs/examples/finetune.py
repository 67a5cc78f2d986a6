"""Fine-tune a causal language model on the replies in a `messages` column of chats."""

import argparse

import torch
import transformers

import ringfeed
from ringfeed.frameworks import TrainerMixin


def make_loaders(paths, tokenizer, length=2048, batch_size=4, tools=None, **options):
    chats = ringfeed.read(paths).tokenize_chat("messages", tokenizer, tools=tools)
    train, check = (
        part.pack(["input_ids", "labels"], length, split=False, truncate=True)
        for part in chats.split([0.95, 0.05])
    )
    return (
        ringfeed.Loader(train, batch_size, shuffle=True, tensors=True, **options),
        ringfeed.Loader(check, batch_size, tensors=True, **options),
    )


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a file, folder or quoted glob, such as 'chats/*.jsonl'")
    parser.add_argument("model", help="a folder or a name on the Hub, with a chat template")
    parser.add_argument("--out", default="out", help="the folder for checkpoints")
    parser.add_argument("--tools", help="the column of each chat's tools, if there is one")
    parser.add_argument("--length", type=int, default=2048, help="of a row. Longer chats are cut")
    parser.add_argument("--batch-size", type=int, default=4, help="in rows")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    arguments = transformers.TrainingArguments(
        args.out, max_steps=args.steps, learning_rate=args.learning_rate, report_to="none"
    )
    train, check = make_loaders(args.chats, tokenizer, args.length, args.batch_size, args.tools)
    with train, check:
        trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=check)
        print(f"before: validation loss {trainer.evaluate()['eval_loss']:.4f}")
        trainer.train()
        print(f"after: validation loss {trainer.evaluate()['eval_loss']:.4f}")
        print(train.stats())


if __name__ == "__main__":
    main()
