"""Run in a fresh process: prints the microseconds from `import kernrt` to a first result, and its error."""

import time

import torch


def main() -> None:
    q = torch.randn(1, 32, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1024, 8, 128, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()

    start = time.perf_counter()
    import kernrt

    out = kernrt.attention(q, k, v)
    torch.cuda.synchronize()
    us = (time.perf_counter() - start) * 1e6

    heads_first = [each.float().transpose(0, 1)[None] for each in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)[0].transpose(
        0, 1
    )
    print(us, float((out - expected).norm() / expected.norm()))


if __name__ == "__main__":
    main()
