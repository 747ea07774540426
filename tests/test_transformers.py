"""kernrt as the attention of Hugging Face Transformers."""

import os
import re
from collections import Counter

import pytest

import generate
import kernrt
import native_programs
from backends import on
from transformers_models import DECODERS, WINDOW, Models, torch, transformers

MODEL = os.environ.get("KERNRT_TEST_MODEL", generate.DEFAULT_MODEL)
on_torch = on(framework="torch")


def real_logits(inputs):
    """Padding is left out, since eager attention averages the values where a query sees nothing."""
    return lambda model: model(**inputs).logits[inputs["attention_mask"].bool()]


def additive(visible, dtype, hidden=None):
    return torch.where(visible, 0.0, torch.finfo(dtype).min if hidden is None else hidden).to(dtype)


def random_mask(models, batch, tokens):
    visible = torch.rand(batch, 1, tokens, tokens, generator=torch.Generator().manual_seed(2)) < 0.5
    visible[..., 0], visible[0, ..., -5:] = True, False
    return visible.to(models.device)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each `plan` and `run`."""
    calls = {"plan": [], "run": []}
    for owner, name in [(kernrt.Attention, "plan"), (kernrt.Plan, "run")]:

        def record(*arguments, name=name, original=getattr(owner, name), **options):  # noqa: B008
            calls[name].append((arguments, options))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, record)
    return calls


@on_torch
@pytest.mark.parametrize("architecture", [*DECODERS, "bert", "modernbert"])
def test_logits_with_any_padding(backend, architecture, calls):
    models = Models(backend, architecture)
    for batch in (1, 2):
        models.check(lambda model, batch=batch: model(models.tokens(batch, 21)).logits)
    assert len(calls["run"]) == 2 * models.ours.config.num_hidden_layers
    holes = models.padded("right", (150, 131))
    holes["attention_mask"][:, 3:70:2] = 0
    for inputs in (models.padded("left"), models.padded("right"), holes):
        models.check(real_logits(inputs))


@on_torch
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("architecture", DECODERS)
def test_generation(backend, architecture, cache):
    models = Models(backend, architecture)
    options = {"cache_implementation": cache, "disable_compile": True}
    models.check_generation(models.padded("left", (WINDOW - 2,)), **options)
    models.check_generation(models.padded("left"), **options)
    models.check_generation(models.padded("left"), 2, prefill_chunk_size=4, **options)


@on_torch
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_continuing_from_a_cache(backend, architecture):
    models = Models(backend, architecture)
    inputs = models.padded("left")
    first = models.check_generation(inputs, 3)
    longer = {
        "input_ids": torch.cat([first.sequences, models.tokens(3, 5)], 1),
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 8), value=1),
    }
    cache = "cache" if getattr(first, "cache", None) is not None else "past_key_values"
    models.check_generation(longer, 3, **{cache: first[cache]})


@on_torch
@pytest.mark.parametrize("architecture", ["gemma2", "bart"])
def test_each_beam_has_the_logits_of_its_text(backend, architecture):
    models, steps = Models(backend, architecture), 5
    inputs = models.padded("right" if architecture == "bart" else "left")
    result = models.ours.generate(
        **inputs, num_beams=3, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True
    )
    ours = torch.stack([result.logits[step][result.beam_indices[:, step].long()] for step in range(steps)], 1)
    if architecture == "bart":
        text = inputs | {"decoder_input_ids": result.sequences[:, :-1]}
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
        text = {"input_ids": result.sequences[:, :-1], "attention_mask": mask}
        text["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    models.check(lambda model: model(**text).logits[:, -steps:], ours=ours)


@on_torch
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("rows", [[[9, 1, 11]], [[9, 1, 11], [4, 17]]], ids=["one-row", "two-rows"])
def test_packed_sequences_are_requests(backend, architecture, rows, calls):
    models = Models(backend, architecture)
    ids = models.tokens(len(rows), 21)
    positions = torch.stack([torch.cat(list(map(torch.arange, row))) for row in rows]).to(models.device)
    lengths = [length for row in rows for length in row]
    with torch.no_grad():
        ours = models.ours(ids, position_ids=positions, use_cache=False).logits.flatten(0, 1)
    models.check(
        lambda model: torch.cat([model(each[None]).logits[0] for each in ids.flatten().split(lengths)]), ours
    )
    assert all(arguments[1].tolist() == lengths for arguments, _ in calls["plan"])
    assert all(options["mask"] is None for _, options in calls["run"])


@on_torch
@pytest.mark.parametrize("form", ["bool", "least", "-10000", "-inf", "one-for-all", "expanded-heads"])
def test_a_mask_of_the_caller(backend, form, calls):
    models = Models(backend, "llama")
    ids, visible = models.tokens(2, 21), random_mask(models, 1 if form == "one-for-all" else 2, 21)
    mask = additive(visible, models.dtype, float(form) if form.startswith("-") else None)
    mask = {"bool": visible, "expanded-heads": mask.expand(-1, 4, -1, -1)}.get(form, mask)
    with torch.no_grad():
        ours = models.ours(ids, attention_mask=mask).logits
    models.check(lambda model: model(ids, attention_mask=additive(visible, model.dtype)).logits, ours)
    assert len(calls["plan"]) == 1


@on_torch
def test_a_mask_that_is_refilled_under_inference_mode(backend):
    models = Models(backend, "llama")
    ids, visible = models.tokens(2, 21), random_mask(models, 2, 21)
    with torch.inference_mode():
        mask = torch.ones_like(visible)
        models.ours(ids, attention_mask=mask)
        ours = models.ours(ids, attention_mask=mask.copy_(visible)).logits
    models.check(lambda model: model(ids, attention_mask=additive(visible, model.dtype)).logits, ours)


@on_torch
@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_may_change_its_mask(backend, in_place):
    def hide_a_key(layer, arguments, options):
        if (mask := options["attention_mask"]).shape[-1] > 2:
            options["attention_mask"] = mask if in_place else mask.clone()
            options["attention_mask"][..., 2] = torch.finfo(mask.dtype).min
        return arguments, options

    def run(model):
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        cache = transformers.DynamicCache(config=model.config)
        # By position, since versions differ in their name for the cache.
        return torch.cat([model(ids, None, None, cache).logits for ids in models.tokens(2, 9).split(8, 1)], 1)

    models = Models(backend, "llama")
    models.check(run)


@on_torch
def test_a_mask_that_a_hook_moves_to_its_own_device_keeps_its_plan(backend, calls):
    def move(layer, arguments, options):
        return arguments, options | {"attention_mask": options["attention_mask"].to(models.device)}

    models = Models(backend, "llama")
    for layer in models.ours.model.layers:
        layer.register_forward_pre_hook(move, with_kwargs=True)
    models.check(real_logits(models.padded("left")))
    assert [arguments[0].causal for arguments, _ in calls["plan"]] == [True]


@on_torch
def test_a_model_that_attends_by_itself_gets_the_mask_that_it_expects(backend):
    models = Models(backend, "bloom")
    models.check(real_logits(models.padded("left")))


@on_torch
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, WINDOW)])
def test_without_a_mask_the_layer_decides(backend, causal, window):
    models = Models(backend, "llama")
    q, k, v = torch.randn(3, 2, 2, 32, 21).to(models.device, models.dtype).transpose(-1, -2)
    layer = torch.nn.Module()
    layer.is_causal = causal
    ours, _ = transformers.AttentionInterface()["kernrt"](layer, q, k, v, None, sliding_window=window)
    visible = torch.ones(21, 21, dtype=torch.bool, device=models.device)
    visible = visible.tril().triu(1 - (window or 21)) if causal else visible
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), visible)
    # The weights and the output are each rounded once, after sums in float32.
    tolerance = (torch.finfo(models.dtype).eps + 1e-6) * v.abs().max().item()
    torch.testing.assert_close(ours.double(), exact.transpose(1, 2), rtol=0, atol=tolerance)


@on_torch
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_plans_once_and_reads_the_cache_in_place(backend, cache, calls):
    models = Models(backend, "llama")
    inputs = models.padded("left", (9, 9))
    result = models.check_generation(inputs, 4, cache_implementation=cache, disable_compile=True)
    assert [arguments[1].tolist() for arguments, _ in calls["plan"]] == [[n, n] for n in range(9, 13)]
    assert all(options["mask"] is None for _, options in calls["run"])
    layers = (getattr(result, "cache", None) or result.past_key_values).layers
    read = [(arguments[2].data_ptr(), arguments[3].data_ptr()) for arguments, _ in calls["run"][-3:]]
    assert read == [(layer.keys.data_ptr(), layer.values.data_ptr()) for layer in layers]


@on_torch
@pytest.mark.parametrize("architecture", ["llama", "mistral", "bert"])
def test_more_layers_wait_no_more_and_no_square_mask_is_made(backend, architecture):
    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func.__name__] += 1
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-2:] == (19, 19):
                assert result.untyped_storage().nbytes() < 19 * 19
            return result

    waits = []
    for layers in (1, 3):
        models, seen = Models(backend, architecture, num_hidden_layers=layers), Counter()
        inputs = models.padded("left")
        with torch.no_grad(), Spy():
            models.ours(**inputs)
        assert seen["plan_run.default"] == layers
        waits.append(seen["_local_scalar_dense.default"] + seen["is_nonzero.default"])
    assert waits[0] == waits[1] > 0


@on_torch
def test_switching_a_loaded_model_and_autocast(backend, calls):
    models = Models(backend, "llama")
    model, ids = models.exact, models.tokens(2, 21)
    with torch.no_grad():
        exact = model(ids).logits
        with torch.autocast(models.device, torch.bfloat16):
            eager = model(ids).logits
            model.set_attn_implementation("kernrt")
            ours = model(ids).logits
    assert [arguments[1].dtype for arguments, _ in calls["run"]] == [torch.bfloat16] * 3
    assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()


@on_torch
def test_what_cannot_be_served_is_named(backend):
    models = Models(backend, "llama", attention_dropout=0.1)
    model, ids = models.ours, models.tokens(2, 9)

    def mask(*shape, value=0, dtype=models.dtype):
        return {"attention_mask": torch.full(shape, value, dtype=dtype, device=models.device)}

    with pytest.raises(ValueError, match=r"require a gradient.*torch\.no_grad"):
        model(ids)
    with torch.no_grad():
        for options, message in [
            ({"output_attentions": True}, "output_attentions is set"),
            (mask(2, 1, 9, 9, value=-0.5), "attention_mask holds a bias"),
            (mask(2, 1, 9, 9, value=torch.nan), "attention_mask holds a bias"),
            (mask(2, 4, 9, 9), "all heads share a mask"),
            (mask(2, 1, 9, 8), r"shape \(2, 1, 9, 8\), expected one that broadcasts to \(2, 1, 9, 9\)"),
            (mask(3, 9, value=1), r"shape \(3, 9\), expected \[2, keys\]"),
            (mask(2, 1, 9, 9, dtype=torch.int64), "dtype torch.int64, expected bool or a float type"),
            ({"cu_seq_lens_q": torch.tensor([0, 4, 9, 18])}, "cu_seq_lens_q marks packed sequences"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                model(ids, **options)
        with pytest.raises(ValueError, match=r"dropout is 0\.1"):
            model.train()(ids)
        with pytest.raises(ValueError, match="head_dim is 20"):
            Models(backend, "llama", head_dim=20).ours(ids)
        with pytest.raises(ValueError, match="passes position_bias"):
            Models(backend, "t5").ours(ids, decoder_input_ids=ids)


@on(framework="torch", gpu=True)
def test_float32_on_a_gpu_is_refused(backend):
    models = Models(backend, "llama")
    with torch.no_grad(), pytest.raises(TypeError, match="float32, expected float16 or bfloat16 on a GPU"):
        models.ours.float()(models.tokens(1, 4))


@on(framework="torch", gpu=False)
def test_the_page_runs_and_gives_the_text_of_eager_attention(backend, capsys, monkeypatch, calls):
    page = (native_programs.ROOT / "docs/transformers.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = {}
    exec(code.replace(generate.DEFAULT_MODEL, MODEL), names)
    printed, model = capsys.readouterr().out, names["model"]
    assert names["name"] == MODEL
    assert len(calls["run"]) == len(calls["plan"]) * model.config.num_hidden_layers > 0
    model.set_attn_implementation("eager")
    ids = model.generate(**names["inputs"], max_new_tokens=8)
    assert printed == "\n".join([*names["tokenizer"].batch_decode(ids, skip_special_tokens=True), ""])
