"""Teach a language model to answer sums briefly, by reinforcement learning. One model samples and trains.

Each step samples a group of answers to each question, scores them with a rule, and moves towards those that beat their
group's mean. The loss comes from `tw.linear_log_probs`, which never holds the logits.
"""

import argparse
import random
import re
import statistics

import torch
from options import at_least
from pretrained import add_options, check_finite, check_output, load, transformers
from rich.progress import MofNCompleteColumn, Progress

import tilewright as tw

IGNORED = -100  # as a target
LONGEST_ANSWER = 12  # tokens


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--steps", type=at_least(2), default=20, metavar="N", help="default: %(default)s")
    parser.add_argument("--questions", type=at_least(1), default=2, metavar="N", help="in a step (default: 2)")
    parser.add_argument("--group", type=at_least(2), default=8, metavar="N", help="answers to each (default: 8)")
    parser.add_argument("--learning-rate", type=float, default=1e-5, metavar="RATE")
    return parser.parse_args()


def reward(answer: str, ended: bool, total: int) -> float:
    """Half for stopping in time, and half if the last number is the right one."""
    return (ended + (re.findall(r"\d+", answer)[-1:] == [str(total)])) / 2


def prompt(tokenizer: transformers.PreTrainedTokenizerBase, a: int, b: int) -> str:
    chat = [{"role": "system", "content": "Do sums."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def sample(
    model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase, prompts: list[str]
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Prompts followed by answers, which of those tokens are not padding, and where the answers start."""
    asked = tokenizer(prompts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
    ids = asked["input_ids"].to(model.device)
    real = asked["attention_mask"].to(model.device).bool()
    whole = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}  # as trained
    end = tokenizer.eos_token_id
    tokens = model.generate(
        ids, attention_mask=real, max_new_tokens=LONGEST_ANSWER, eos_token_id=end, pad_token_id=end, **whole
    )
    ends = tokens[:, ids.shape[1] :] == end
    return tokens, torch.cat([real, ends.cumsum(1) == ends], 1), ids.shape[1]


def log_probs(
    model: transformers.PreTrainedModel, tokens: torch.Tensor, real: torch.Tensor, start: int
) -> torch.Tensor:
    """Of each token of the answers, and 0 after their ends."""
    positions = (real.cumsum(1) - 1).clamp(min=0)
    head = model.get_output_embeddings()
    hidden = model.base_model(tokens, attention_mask=real, position_ids=positions, use_cache=False)[0]
    target = tokens.where(real, IGNORED)[:, start:]
    return tw.linear_log_probs(hidden[:, start - 1 : -1], head.weight, target, bias=head.bias).log_prob


def check_head(model: transformers.PreTrainedModel, name: str) -> None:
    """`log_probs` takes the logits to be the output layer's."""
    tokens = torch.arange(8, device=model.device)[None]
    with torch.no_grad():
        plain = model.get_output_embeddings()(model.base_model(tokens)[0])
        if not torch.allclose(model(tokens).logits, plain, atol=1e-3):
            raise SystemExit(f"error: {name} scales or caps its logits: give linear_log_probs that scale or softcap")


def step(
    model: transformers.PreTrainedModel, tokenizer: transformers.PreTrainedTokenizerBase, questions: int, group: int
) -> tuple[torch.Tensor, float, str]:
    """The loss, the mean reward, and one exchange."""
    sums = [pair for _ in range(questions) for pair in [(random.randrange(10), random.randrange(10))] * group]
    tokens, real, start = sample(model, tokenizer, [prompt(tokenizer, *pair) for pair in sums])
    answers = tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)
    ended = (tokens[:, start:] == tokenizer.eos_token_id).any(1).tolist()
    rewards = torch.tensor(list(map(reward, answers, ended, map(sum, sums)))).view(questions, group)
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1).to(model.device)
    loss = -(advantages * log_probs(model, tokens, real, start)).sum() / real[:, start:].sum()
    return loss, rewards.mean().item(), f"{sums[0][0]} + {sums[0][1]}? {answers[0]!r}"


def main() -> None:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    if arguments.output:
        check_output(arguments.output)
    model, tokenizer = load(arguments.model)
    if not tokenizer.chat_template or tokenizer.eos_token is None:
        raise SystemExit(f"error: {arguments.model} is not a chat model: it lacks a chat template or an end token")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.to("cuda" if on_gpu else "cpu").eval()  # without dropout, so that it trains the policy that it sampled
    check_head(model, arguments.model)
    transformers.set_seed(arguments.seed)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0)
    rewards = []
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("Sampling", total=arguments.steps)
        for i in range(arguments.steps):
            with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
                loss, mean, exchange = step(model, tokenizer, arguments.questions, arguments.group)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rewards.append(mean)
            progress.update(task, advance=1, description=f"reward {mean:.2f}")
            if i in (0, arguments.steps - 1):
                progress.console.print(exchange, markup=False)
    check_finite(model)
    quarter = max(1, len(rewards) // 4)
    print(f"Reward {statistics.mean(rewards[:quarter]):.2f} -> {statistics.mean(rewards[-quarter:]):.2f}")
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    print(f"Saved in {arguments.output}" if arguments.output else "Not saved: pass --output FOLDER to keep it")


if __name__ == "__main__":
    main()
