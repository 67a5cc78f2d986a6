"""Fine-tune a causal language model on the last reply of each chat in a `messages` column."""

import argparse

import torch
import transformers

import ringfeed
from ringfeed import Loader, Pad
from ringfeed.frameworks import TrainerMixin


def make_loaders(paths, tokenizer, cache, max_tokens=16_384, **options):
    def render(batch):
        chats, ids_of = batch[0].to_pylist(), tokenizer.apply_chat_template
        ids = ids_of(chats, return_dict=False)
        prompts = ids_of([c[:-1] for c in chats], add_generation_prompt=True, return_dict=False)
        labels = [[-100] * len(p) + row[len(p) :] for p, row in zip(prompts, ids, strict=True)]
        return {"ids": ids, "labels": labels}

    chats = ringfeed.read(paths, columns=["messages"]).map_batches(render).cache(cache)
    train, check = chats.split([0.95, 0.05])
    tensors = {"input_ids": Pad("ids", fill=0), "labels": Pad("labels", fill=-100)}
    options |= {"bucket_by": "ids", "max_tokens": max_tokens, "tensors": tensors}
    return Loader(train, 256, shuffle=True, **options), Loader(check, 256, **options)


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a file, folder or quoted glob, such as 'chats/*.jsonl'")
    parser.add_argument("model", help="a folder or a name on the Hub, with a chat template")
    parser.add_argument("--out", default="out", help="the folder for checkpoints and the cache")
    parser.add_argument("--max-tokens", type=int, default=16_384, help="in a batch")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    arguments = transformers.TrainingArguments(
        args.out, max_steps=args.steps, learning_rate=args.learning_rate, report_to="none"
    )
    train, check = make_loaders(args.chats, tokenizer, f"{args.out}/cache", args.max_tokens)
    with train, check:
        trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=check)
        print(f"before: validation loss {trainer.evaluate()['eval_loss']:.4f}")
        trainer.train()
        print(f"after: validation loss {trainer.evaluate()['eval_loss']:.4f}")
        print(train.stats())


if __name__ == "__main__":
    main()
