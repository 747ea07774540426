"""Tiny models with random weights, run with kernrt and judged by Transformers' eager attention."""

import pytest

import kernrt.compat.transformers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY = 96
WINDOW = 6
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_ENCODER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODERS = {
    "llama": _DECODER | {"num_hidden_layers": 3},
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _DECODER
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "qwen3": _DECODER,
    # Every token takes every expert, so that rounding cannot change a choice.
    "gpt_oss": _DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True},
}
_OTHERS = {
    "bloom": ("AutoModelForCausalLM", {"hidden_size": 64, "n_layer": 2, "n_head": 2}),
    "bert": ("AutoModelForMaskedLM", _ENCODER),
    "modernbert": ("AutoModelForMaskedLM", _ENCODER | {"local_attention": WINDOW}),
    "bart": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 64, "forced_eos_token_id": None, "decoder_start_token_id": 1}
        | {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
        | {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    ),
    "t5": ("AutoModelForSeq2SeqLM", {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2}),
}


class Models:
    """`ours` has kernrt, in float32 on the CPU and float16 on a GPU. `exact` is eager in float32."""

    def __init__(self, backend, architecture, **changes):
        kernrt.compat.transformers.register()
        self.device = "cuda" if backend.on_gpu else "cpu"
        self.dtype = torch.float16 if backend.on_gpu else torch.float32
        kind, sizes = _OTHERS.get(architecture) or ("AutoModelForCausalLM", DECODERS[architecture])
        ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}

        def make(attention, dtype):
            config = transformers.AutoConfig.for_model(architecture, **ids | sizes | changes)
            options = {"experts_implementation": "eager"} if architecture == "gpt_oss" else {}
            model = getattr(transformers, kind).from_config(config, attn_implementation=attention, **options)
            torch.manual_seed(0)
            for name, parameter in model.named_parameters():
                # The usual weights are so small that every softmax would be flat.
                is_gain = parameter.ndim == 1 and name.endswith("weight") and architecture != "gemma2"
                torch.nn.init.normal_(parameter, mean=float(is_gain), std=1.0 if "sinks" in name else 0.15)
                # Not `model.to`, which would round the rotary frequencies too.
                parameter.data = parameter.data.half().to(dtype)
            return model.eval().to(self.device)

        self.exact = make("eager", torch.float32)
        self.ours = make("kernrt", self.dtype)
        self._rounded = None if self.dtype == torch.float32 else make("eager", self.dtype)

    def tokens(self, *shape):
        return torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(1)).to(self.device)

    def padded(self, side, lengths=(19, 7, 12)):
        """Ids and their mask, as a tokenizer gives them."""
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long().to(self.device)
        mask = mask.flip(1) if side == "left" else mask
        return {"input_ids": self.tokens(*mask.shape) * mask, "attention_mask": mask}

    def check(self, run, ours=None):
        """`run(model)` gives logits. In float16, ours are about as near to the exact ones as eager's are."""
        with torch.no_grad():
            exact, actual = run(self.exact), run(self.ours) if ours is None else ours
            tolerance = 1e-4
            if self._rounded is not None:
                tolerance = 3 * (run(self._rounded).float() - exact).abs().max().item()
        assert tolerance < 0.1 * exact.std()
        torch.testing.assert_close(actual.float(), exact, rtol=0, atol=tolerance)

    def check_generation(self, inputs, new_tokens=WINDOW + 2, **options):
        """Every step's logits, against one eager pass over the text, so that a near tie changes nothing."""
        result = self.ours.generate(
            **inputs, max_new_tokens=new_tokens, output_logits=True, return_dict_in_generate=True, **options
        )
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, new_tokens - 1), value=1)
        text = {"input_ids": result.sequences[:, :-1], "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        self.check(
            lambda model: model(**text, attention_mask=mask).logits[:, -new_tokens:],
            ours=torch.stack(result.logits, 1),
        )
        return result
