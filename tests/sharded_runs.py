"""What the sharded examples compute on a tiny model. As a script, it is one of torchrun's ranks."""

import os
import pickle
import sys
from pathlib import Path

import context_parallel
import fresh_process
from backends import Torch
from generation_jobs import TINY_PROMPTS, Job, device_of
from serving.frameworks import open_ranks
from serving.linear import QUANTIZATIONS

SAMPLING = {"seed": 1, "temperature": 1.0, "top_k": 20, "top_p": 0.9}
# Within a page, at the end of a page, and at and beyond the end of a stripe of two ranks and of three. Chunks
# cross pages, and the decodes of the shortest start with ranks that hold no key.
TEXT_LENS, CHUNK, DECODES = [19, 34, 50, 66, 67, 170], 21, 18


def torchrun(ranks, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]
    return fresh_process.python(
        *launcher, *map(str, arguments), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )


def run_all(backend, framework, model, completions):
    def job(**options):
        return Job(backend, model, TINY_PROMPTS, framework=framework, **options)

    plain = job()
    texts = context_parallel.random_texts(TEXT_LENS, framework.dtype)
    results = {
        "logits": plain.logits_along(completions),
        "sampled": job(**SAMPLING).completions(),
        "attended": context_parallel.attend(backend.framework, framework, texts, CHUNK, DECODES),
        "cache_shape": _share_shape(plain.engine.caches[0].k),
        "weight_shapes": [
            _share_shape(part.weight) for part in plain.engine.weights.layers[0] if isinstance(part, tuple)
        ],
    }
    if framework.dtype != "float32":
        results |= {name: job(quantize=name).logits_along(completions) for name in QUANTIZATIONS}
    return results


def _share_shape(array):
    return array.sharding.shard_shape(array.shape) if hasattr(array, "sharding") else tuple(array.shape)


def main(folder):
    on_gpu, dtype, all_reduce, model, completions = pickle.loads((folder / "inputs").read_bytes())
    backend = Torch(on_gpu)
    with open_ranks("torch", device_of(backend), dtype, all_reduce=all_reduce) as framework:
        results = run_all(backend, framework, model, completions)
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
