"""A step's index tensors on the device, and kernrt's plans of them."""

from typing import Any

import torch
from torch import Tensor

import kernrt
from kernrt.compat.flashinfer._arguments import expect_indices, expect_tensor
from kernrt.compat.flashinfer._requests import Requests, longest

_Planner = kernrt.Attention | kernrt.MLA


class Schedule:
    """In CUDA-graph mode, all that a run reads keeps its address from one `update` to the next.

    `buffers` chooses that mode: the caller's fixed tensors by name, in the order of `Requests.given`.
    """

    def __init__(self, op: str, workspace: Tensor, buffers: dict[str, Tensor | None] | None) -> None:
        expect_tensor(op, "float_workspace_buffer", workspace)
        self.device = workspace.device
        for name, buffer in (buffers or {}).items():
            if buffer is None:
                raise ValueError(f"{op}: {name} is missing, expected a tensor with use_cuda_graph")
            expect_indices(op, name, buffer)
            if buffer.device != self.device:
                raise ValueError(
                    f"{op}: {name} is on {buffer.device}, expected the workspace's {self.device}"
                )
        self._buffers: dict[str, Any] = buffers or {}
        self.is_fixed = buffers is not None
        self._bounds: dict[str, Any] = {}
        self._plans: dict[_Planner, Any] = {}
        self.page_indptr: Tensor | None = None
        self.page_table: Tensor | None = None

    def check_fits(self, op: str, requests: Requests) -> None:
        if not self.is_fixed:
            return
        for (name, given), (buffer_name, buffer) in zip(
            requests.given.items(), self._buffers.items(), strict=True
        ):
            may_be_shorter = "indices" in name
            if len(given) > len(buffer) or (len(given) < len(buffer) and not may_be_shorter):
                raise ValueError(
                    f"{op}: {name} has {len(given)} elements, expected {'at most ' * may_be_shorter}"
                    f"the {len(buffer)} of {buffer_name} with use_cuda_graph"
                )
        for name, what, size in (
            ("max_tokens", "queries", requests.tokens),
            ("max_qo_len", "queries in a request", longest(requests.qo_lens)),
        ):
            if size > self._bounds.get(name, size):
                raise ValueError(
                    f"{op}: qo_indptr has {size} {what}, "
                    f"expected at most the first plan's {self._bounds[name]} with use_cuda_graph"
                )

    def update(
        self,
        op: str,
        requests: Requests,
        planner: _Planner,
        non_blocking: bool,
        max_qo_len: int | None = None,
    ) -> None:
        """`max_qo_len` is a promise for every step of CUDA-graph mode. Only the first step's counts."""
        self.check_fits(op, requests)
        self._tokens, self._page_size = requests.tokens, requests.page_size
        non_blocking = non_blocking and self.device.type == "cuda"
        given = [self._unpinned(tensor) for tensor in requests.given.values()]
        if self.is_fixed:
            if not self._bounds:
                self._bounds = {"max_tokens": self._tokens} | (
                    {"max_qo_len": max_qo_len} if max_qo_len else {}
                )
                self._kv_lens = torch.empty_like(requests.kv_lens, device=self.device)
            placed = list(self._buffers.values())
            for buffer, tensor in zip([*placed, self._kv_lens], [*given, requests.kv_lens], strict=True):
                buffer[: len(tensor)].copy_(tensor, non_blocking=non_blocking)
        else:
            placed = [tensor.to(self.device, non_blocking=non_blocking).contiguous() for tensor in given]
            self._kv_lens = requests.kv_lens.to(self.device, non_blocking=non_blocking)
            self._bounds = {
                "max_tokens": self._tokens,
                "max_qo_len": longest(requests.qo_lens),
                "max_kv_len": longest(requests.kv_lens),
            }
            self._plans = {}
        self._qo_indptr = None if requests.qo_lens is None else placed[0]
        self.page_indptr, self.page_table = placed[-3:-1] if requests.page_size else (None, None)
        # A captured graph may hold any of them.
        for each, plan in self._plans.items():
            each.plan(self._kv_lens, qo_indptr=self._qo_indptr, out=plan)
        self.plan_for(planner)

    def plan_for(self, planner: _Planner) -> Any:
        if (plan := self._plans.get(planner)) is None:
            plan = planner.plan(self._kv_lens, qo_indptr=self._qo_indptr, **self._bounds)
            # One made during capture is part of that graph alone: only a replay fills it.
            if not (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                self._plans[planner] = plan
        return plan

    def check_run(self, op: str, q: Tensor, page_size: int | None) -> None:
        """A GPU could not refuse these, and would give wrong rows."""
        most = self._bounds["max_tokens"]
        if not self._tokens <= len(q) <= most:
            rows = most if most == self._tokens else f"{self._tokens} to {most}"
            raise ValueError(f"{op}: the queries have {len(q)} rows, expected the plan's {rows}")
        if page_size != self._page_size:
            raise ValueError(
                f"{op}: the cache has pages of {page_size}, expected page_size = {self._page_size}"
            )

    def _unpinned(self, tensor: Tensor) -> Tensor:
        """A GPU reads pinned memory later, when the caller may have written the next step into it."""
        return (
            tensor.clone() if self.device.type == "cuda" and tensor.is_cpu and tensor.is_pinned() else tensor
        )
