"""Generate text with a Llama-architecture model: continuous batching over a paged KV cache, on kernrt.

python examples/generate.py --framework torch --prompt "The capital of France is" --prompt "def fib(n):"
"""

import argparse
import math
import time
from collections.abc import Sequence

from serving.checkpoint import Checkpoint
from serving.engine import Engine
from serving.frameworks import FRAMEWORK_NAMES, Framework, open_framework
from serving.linear import QUANTIZATIONS
from serving.model import Sampling
from serving.scheduler import PAGE_SIZE, Scheduler, fit_limits, make_requests

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number, 0 or more")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return float(text)


def make_parser(description: str, frameworks: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face hub name or a folder (default: %(default)s)")
    add("--prompt", action="append", help="text to continue, with no chat template added; repeatable")
    add("--max-new-tokens", type=positive, default=32, help="for each prompt (default: %(default)s)")
    add(
        "--temperature", type=temperature, help="0 takes the likeliest token (default: 0, or 1 with a filter)"
    )
    add("--top-k", type=positive, default=0, help="draw among this many of the likeliest tokens")
    add("--top-p", type=share, default=1.0, help="draw among the likeliest tokens that make up this share")
    add("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    add("--framework", choices=frameworks, default=frameworks[0], help="(default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], help="(default: cuda where the framework and kernrt have it)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="(default: bfloat16 on a GPU or with int4 weights, and otherwise float32)",
    )
    add("--quantize", choices=QUANTIZATIONS, help="the layers' weights, and with 8 bits their inputs too")
    add("--max-batch", type=positive, default=32, help="the most requests in a step (default: %(default)s)")
    add("--token-budget", type=positive, default=512, help="the most tokens in a step (default: %(default)s)")
    add(
        "--cache-pages", type=positive, help=f"pages of {PAGE_SIZE} tokens (default: enough for a full batch)"
    )
    return parser


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.temperature is None:
        options.temperature = 1.0 if options.top_k > 0 or options.top_p < 1 else 0.0
    if options.dtype is None and options.quantize == "int4":
        options.dtype = "bfloat16"
    return options


def complete_prompts(framework: Framework, options: argparse.Namespace) -> None:
    prompts = options.prompt or DEFAULT_PROMPTS
    checkpoint = Checkpoint(options.model)
    prompt_ids = [checkpoint.encode(prompt) for prompt in prompts]
    requests = make_requests(prompt_ids, options.max_new_tokens, checkpoint.config.context, options.seed)
    limits = fit_limits(requests, options.max_batch, options.token_budget, options.cache_pages)
    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    engine = Engine(framework, checkpoint, limits, sampling, options.quantize)
    engine.warm_up()
    start = time.perf_counter()
    engine.serve(Scheduler(requests, limits, checkpoint.eos_ids))
    seconds = time.perf_counter() - start
    if framework.rank != 0:
        return

    for prompt, request in zip(prompts, requests, strict=True):
        print(f">>> {prompt}\n{checkpoint.decode_completion(request.prompt, request.completion)}\n")
    new_tokens = sum(len(request.completion) for request in requests)
    prompt_tokens = sum(map(len, prompt_ids))
    ways = f"{framework.ways} ways" if framework.ways > 1 else None
    setup = filter(None, [options.framework, framework.device, framework.dtype, options.quantize, ways])
    print(
        f"{new_tokens / seconds:.1f} tokens/s: {new_tokens} new tokens and {prompt_tokens} of prompt "
        f"in {seconds:.3f} s, loading, compiling and warm-up excluded ({', '.join(setup)})"
    )


def main() -> None:
    parser = make_parser("Generate text with a Llama-architecture model, on kernrt.", FRAMEWORK_NAMES)
    options = parse_options(parser)
    try:
        complete_prompts(open_framework(options.framework, options.device, options.dtype), options)
    except (ValueError, FloatingPointError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
