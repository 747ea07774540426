"""generate.py with the model's layers and KV cache divided among ranks.

torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py
JAX_NUM_CPU_DEVICES=3 python examples/tensor_parallel.py --framework jax --device cpu
"""

from generate import complete_prompts, make_parser, parse_options, positive
from serving.frameworks import SHARDED_FRAMEWORK_NAMES, open_ranks


def main() -> None:
    parser = make_parser("Generate text with a tensor-parallel model, on kernrt.", SHARDED_FRAMEWORK_NAMES)
    add = parser.add_argument
    add("--ways", type=positive, help="the number of ranks (default: torchrun's, or all of JAX's devices)")
    add(
        "--all-reduce",
        choices=["kernrt", "torch"],
        help="under torchrun; torch also works across machines and without peer access (default: kernrt)",
    )
    options = parse_options(parser)
    if options.framework == "torch":
        options.all_reduce = options.all_reduce or "kernrt"
    try:
        with open_ranks(
            options.framework, options.device, options.dtype, options.ways, options.all_reduce
        ) as framework:
            complete_prompts(framework, options)
    except (ValueError, FloatingPointError, RuntimeError) as error:
        # On every rank, since torchrun ends the others when the first one fails.
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
