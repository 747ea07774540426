"""A Llama-architecture config.json, and the rotary frequencies that it asks for."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    has_attention_bias: bool
    has_mlp_bias: bool
    has_tied_head: bool
    rope_options: dict[str, Any]  # as kernrt.rope names them


def parse_config(fields: dict[str, Any]) -> Config:
    # Older configs have rope_theta beside rope_scaling, and newer ones both in rope_parameters.
    rope: dict[str, Any] = {
        name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields
    }
    rope |= fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    _require("model_type", fields.get("model_type"), "llama")
    _require("hidden_act", fields.get("hidden_act", "silu"), "silu")
    _require("quantization_config", fields.get("quantization_config"), None)
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    try:
        num_qo_heads = fields["num_attention_heads"]
        head_dim = fields.get("head_dim") or fields["hidden_size"] // num_qo_heads
        return Config(
            vocab_size=fields["vocab_size"],
            hidden_size=fields["hidden_size"],
            mlp_size=fields["intermediate_size"],
            num_layers=fields["num_hidden_layers"],
            num_qo_heads=num_qo_heads,
            num_kv_heads=fields.get("num_key_value_heads") or num_qo_heads,
            head_dim=head_dim,
            context=fields.get("max_position_embeddings", 2048),
            norm_eps=fields.get("rms_norm_eps", 1e-6),
            has_attention_bias=fields.get("attention_bias", False),
            has_mlp_bias=fields.get("mlp_bias", False),
            has_tied_head=fields.get("tie_word_embeddings", False),
            rope_options=_rope_options(rope),
        )
    except KeyError as error:
        raise ValueError(f"config.json has no {error}") from None


def _require(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise ValueError(f"config.json has {name} {value!r}, expected {' or '.join(map(repr, supported))}")


def _rope_options(rope: dict[str, Any]) -> dict[str, Any]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require("rope_type", kind, "default", "linear", "llama3")
    options = {"theta": float(rope.get("rope_theta", 1e4))}
    if kind != "default":
        options["rope_scale"] = rope["factor"]
    if kind == "llama3":
        options["original_context"] = rope["original_max_position_embeddings"]
        options |= {name: rope[name] for name in ("low_freq_factor", "high_freq_factor")}
    return options
