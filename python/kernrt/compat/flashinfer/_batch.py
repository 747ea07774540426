"""Planned attention over a batch, which every wrapper but MLA's is a form of."""

from typing import Any

from torch import Tensor

from kernrt.compat.flashinfer._arguments import expect_one_of, expect_tensor, page_axis, split_cache
from kernrt.compat.flashinfer._masks import fixed_rows, mask_rows
from kernrt.compat.flashinfer._options import Heads, Scoring, attention_for
from kernrt.compat.flashinfer._requests import Requests
from kernrt.compat.flashinfer._schedule import Schedule


class Batch:
    """Its results are kernrt's, with a natural log-sum-exp."""

    def __init__(
        self,
        op: str,
        workspace: Tensor,
        kv_layout: str,
        buffers: dict[str, Tensor | None] | None = None,
        mask_buffer: Tensor | None = None,
    ) -> None:
        expect_one_of(op, "kv_layout", kv_layout, "NHD", "HND")
        self.kv_layout = kv_layout
        self.schedule = Schedule(op, workspace, buffers)
        self.scoring = Scoring()
        self._mask_buffer = mask_buffer
        self._heads: Heads | None = None
        self._mask: Tensor | None = None
        self._ragged_keys = 0

    def plan(
        self,
        op: str,
        requests: Requests,
        heads: Heads,
        scoring: Scoring,
        non_blocking: bool = True,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
    ) -> None:
        # All that can be refused comes first, so that the last plan survives.
        self.schedule.check_fits(op, requests)
        rows = mask_rows(op, mask, packed_mask, requests, self.schedule.device)
        attention = attention_for(heads, _under(rows, scoring), self.kv_layout)
        self._mask = self._in_fixed_rows(op, rows) if self.schedule.is_fixed else rows
        self.schedule.update(op, requests, attention, non_blocking)
        self._heads, self.scoring = heads, scoring
        self._ragged_keys = 0 if requests.page_size else int(requests.kv_lens.sum())

    def run_paged(self, op: str, q: Tensor, cache: Any, **options: Any) -> Any:
        k, v = split_cache(op, cache, self.kv_layout)
        return self._run(op, q, k, v, k.shape[page_axis(self.kv_layout)], options)

    def run_ragged(self, op: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        expect_tensor(op, "k", k, 3)
        if (keys := k.shape[page_axis(self.kv_layout) - 1]) < self._ragged_keys:
            raise ValueError(f"{op}: k has {keys} keys, expected the {self._ragged_keys} of kv_indptr")
        return self._run(op, q, k, v, None, options)

    def _run(
        self, op: str, q: Tensor, k: Tensor, v: Tensor, page_size: int | None, options: dict[str, Any]
    ) -> Any:
        if self._heads is None:
            raise RuntimeError(f"{op}: nothing is planned. Call plan first")
        expect_tensor(op, "q", q, 3)
        for name, tensor, option, dtype in (
            ("q", q, "q_data_type", self._heads.dtype),
            ("k", k, "kv_data_type", self._heads.kv_dtype),
        ):
            if tensor.dtype != dtype:
                raise ValueError(
                    f"{op}: {name} has dtype {tensor.dtype}, expected the plan's {option}, {dtype}"
                )
        schedule = self.schedule
        schedule.check_run(op, q, page_size)
        plan = schedule.plan_for(attention_for(self._heads, _under(self._mask, self.scoring), self.kv_layout))
        mask = None if self._mask is None else self._mask[: len(q)]
        return plan.run(q, k, v, schedule.page_table, page_indptr=schedule.page_indptr, mask=mask, **options)

    def _in_fixed_rows(self, op: str, rows: Tensor | None) -> Tensor | None:
        if (rows is None) != (self._mask_buffer is None):
            missing = "custom_mask" if rows is None else "custom_mask_buf"
            raise ValueError(
                f"{op}: {missing} is missing. With use_cuda_graph, every plan has a mask if the wrapper has "
                "custom_mask_buf, and otherwise none"
            )
        if rows is None:
            return None
        fixed = fixed_rows(rows, self._mask_buffer) if self._mask is None else self._mask
        tokens, width = rows.shape
        if width > fixed.shape[1]:
            raise ValueError(
                f"{op}: custom_mask has a request of more than the {8 * fixed.shape[1]} keys that there is "
                "room for with use_cuda_graph. Give the first plan the longest request"
            )
        fixed[:tokens, -width:] = rows
        return fixed


def _under(mask: Tensor | None, scoring: Scoring) -> Scoring:
    """A custom mask replaces the causal one, where kernrt would apply both."""
    return scoring if mask is None else scoring._replace(causal=False)
