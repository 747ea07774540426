"""examples/generate.py against `transformers`. KERNRT_TEST_MODEL names a folder to use in SmolLM2's place."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import generate
from backends import BACKENDS, normal, on
from generation_jobs import NEW_TOKENS, TINY_CONTEXT, TINY_PROMPTS, TINY_VOCABULARY, Job, device_of
from serving.batch import pack
from serving.checkpoint import Checkpoint
from serving.frameworks import open_framework
from serving.linear import QUANTIZATIONS, load_linear
from serving.scheduler import Scheduler, fit_limits, make_requests

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MODEL = os.environ.get("KERNRT_TEST_MODEL", generate.DEFAULT_MODEL)
PROMPTS = [
    "The capital of France is",
    "A lighthouse keeper kept a list of the ships that passed in the night. On Monday there were three, on "
    "Tuesday five, and on Wednesday none at all, because a storm had closed the harbour. On Thursday morning "
    "she climbed the stairs, looked out at the grey water, and",
    "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n",
    "Hello",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
]

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def load_reference(model, dtype="float32"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))


@cache
def reference_texts(model, prompts):
    """Each prompt's ids, and its greedy fp32 completion."""
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(model), load_reference(model)
    prompt_ids, completions = [tokenizer(prompt).input_ids for prompt in prompts], []
    for ids in map(torch.tensor, prompt_ids):
        text = reference.generate(
            ids[None], attention_mask=torch.ones_like(ids)[None], max_new_tokens=NEW_TOKENS, do_sample=False
        )
        completions.append(text[0, len(ids) :].tolist())
    return prompt_ids, completions


@cache
def reference_logits(model, prompts, dtype):
    reference = load_reference(model, dtype)
    with torch.no_grad():
        rows = [
            reference(torch.tensor([prompt + completion[:-1]])).logits[0, len(prompt) - 1 :]
            for prompt, completion in zip(*reference_texts(model, prompts), strict=True)
        ]
    return torch.cat(rows).double().numpy()


def save_tiny_model(folder, max_shard_size="1GB", **overrides):
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 128, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=TINY_VOCABULARY,
        num_hidden_layers=2,
        max_position_embeddings=TINY_CONTEXT,
        **sizes | overrides,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        # Biases start at zero and norms at one, which would hide a mix-up.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.1)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(TINY_VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """None removes a field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in fields.items() if value is not None}))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def quantizable_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantizable")
    return save_tiny_model(folder, intermediate_size=96, attention_bias=True, mlp_bias=True)


@pytest.fixture
def tiny_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def run_main(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", *map(str, arguments)])
        try:
            generate.main()
        except SystemExit as exit:
            assert exit.code != 0
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run


@on(gpu=False)
def test_greedy_tokens_equal_those_of_transformers(backend):
    prompt_ids, completions = reference_texts(MODEL, tuple(PROMPTS))
    job = Job(backend, MODEL, PROMPTS)
    assert [request.prompt for request in job.requests] == prompt_ids
    assert job.completions() == completions


def test_those_prompts_are_chunked_mixed_with_decodes_and_reuse_pages():
    checkpoint = Checkpoint(MODEL)
    requests = make_requests([checkpoint.encode(prompt) for prompt in PROMPTS], NEW_TOKENS, 1000, seed=0)
    scheduler = Scheduler(requests, fit_limits(requests, 3, 24, 8), eos_ids=())
    steps = []
    while chunks := scheduler.next_step():
        steps.append(chunks)
        scheduler.finish_step(chunks, [0] * len(chunks))
    for chunks in steps:
        pages = [page for chunk in chunks for page in chunk.request.pages]
        assert len(set(pages)) == len(pages)
        assert len(chunks) <= 3
        assert sum(end - start for _, start, end in chunks) <= 24
    assert any(0 < start < request.prompt_len for chunks in steps for request, start, _ in chunks)
    assert any(len({start < request.prompt_len for request, start, _ in chunks}) == 2 for chunks in steps)
    assert sum(len(request.pages) for request in requests) > 8
    assert [len(request.completion) for request in requests] == [NEW_TOKENS] * len(PROMPTS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "backend",
    [each for each in BACKENDS if each.on_gpu or each.framework == "numpy"],
    ids=lambda each: each.name,
)
def test_16_bit_logits_are_as_near_to_fp32_as_those_of_transformers(backend, dtype):
    prompts = tuple(PROMPTS)
    exact = reference_logits(MODEL, prompts, "float32")
    ours = Job(backend, MODEL, prompts, dtype).logits_along(reference_texts(MODEL, prompts)[1])
    our_errors, their_errors = (
        np.linalg.norm(logits - exact, axis=1) for logits in (ours, reference_logits(MODEL, prompts, dtype))
    )
    assert our_errors.mean() <= 1.5 * their_errors.mean()
    assert our_errors.max() <= 2 * their_errors.max()


def test_the_command_prints_completions_and_speed(backend, run_main):
    output = run_main(
        "--model",
        MODEL,
        "--framework",
        backend.framework,
        "--max-new-tokens",
        3,
        "--prompt",
        "One, two,",
        "--prompt",
        "Hello",
        *["--device", "cpu"] * (not backend.on_gpu),
    )
    assert re.search(r">>> One, two,\n.*\S.*\n\n>>> Hello\n.*\S", output, re.DOTALL)
    dtype = "bfloat16" if backend.on_gpu else "float32"
    assert re.search(
        rf"[\d.]+ tokens/s: 6 new tokens .*\({backend.framework}, {device_of(backend)}, {dtype}\)", output
    )


def test_numpy_needs_no_other_framework():
    script = (
        "import sys, generate; generate.main(); "
        "print(sorted({'torch', 'jax', 'cupy', 'transformers'} & set(sys.modules)))"
    )
    folders = [Path(generate.__file__).parent, *filter(None, sys.path)]
    process = subprocess.run(
        [sys.executable, "-c", script, "--model", MODEL, "--max-new-tokens", "2"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "tokens/s" in process.stdout
    assert process.stdout.splitlines()[-1] == "[]"


@on(framework="jax")
def test_the_jax_step_compiles_once_for_each_shape(backend, tiny_model, caplog):
    import jax

    job = Job(backend, tiny_model, TINY_PROMPTS)
    with jax.log_compiles():
        job.completions()
    compiled = [message for message in caplog.messages if message.startswith("Finished XLA compilation")]
    assert len(compiled) == 2, compiled


@on(framework="jax")
@pytest.mark.parametrize("tokens", [1, 2], ids=["decode", "mixed"])
def test_the_jax_step_copies_no_cache(backend, tiny_model, tokens):
    engine = Job(backend, tiny_model, TINY_PROMPTS).engine
    arrays = [array for cache in engine.caches for array in cache]
    shape = engine.shape_for(1, tokens)
    hlo = engine.step.lower(engine.weights, engine.caches, pack([], shape), shape).compile().as_text()
    assert len(re.findall(r"(?:may|must)-alias", hlo.splitlines()[0])) == len(arrays)
    cache_type = re.escape(str(list(arrays[0].shape)).replace(" ", ""))
    producers = set(re.findall(rf"= (?:\([^)]*?)?\w+{cache_type}.*? ([a-z-]+)\(", hlo))
    assert "custom-call" in producers
    assert producers <= {"parameter", "custom-call", "get-tuple-element", "tuple", "bitcast"}


@pytest.mark.parametrize(
    ("saved_with", "config_changes"),
    [
        pytest.param({"max_shard_size": "100KB"}, {}, id="sharded"),
        pytest.param({"tie_word_embeddings": True}, {}, id="tied"),
        pytest.param({"attention_bias": True}, {}, id="attention-bias"),
        pytest.param({"mlp_bias": True}, {}, id="mlp-bias"),
        pytest.param(
            {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}, {}, id="head-dim"
        ),
        pytest.param(
            {"num_key_value_heads": 2}, {"num_key_value_heads": None, "head_dim": None}, id="defaults"
        ),
        pytest.param({}, {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}, id="theta"),
        pytest.param({}, {"rope_parameters": LLAMA3_SCALING | {"rope_theta": 300.0}}, id="llama3"),
        pytest.param(
            {},
            {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": LLAMA3_SCALING},
            id="old-llama3",
        ),
        pytest.param(
            {}, {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}}, id="old-linear"
        ),
    ],
)
@on(framework="numpy")
def test_checkpoint_variants_give_the_logits_of_transformers(backend, tmp_path, saved_with, config_changes):
    model, prompts = save_tiny_model(tmp_path, **saved_with), tuple(TINY_PROMPTS)
    edit_json(model / "config.json", **config_changes)
    logits = Job(backend, model, prompts).logits_along(reference_texts(model, prompts)[1])
    np.testing.assert_allclose(logits, reference_logits(model, prompts, "float32"), atol=1e-4)


def test_biases_and_scaled_rope_work_in_16_bits_on_every_backend(backend, tmp_path):
    rope = LLAMA3_SCALING | {"rope_theta": 300.0}
    model = save_tiny_model(tmp_path, attention_bias=True, mlp_bias=True, rope_parameters=rope)
    prompts = tuple(TINY_PROMPTS)
    exact = reference_logits(model, prompts, "float32")
    ours = Job(backend, model, prompts, "float16").logits_along(reference_texts(model, prompts)[1])
    assert abs(ours - exact).max() <= 2 * abs(reference_logits(model, prompts, "float16") - exact).max()


# The root mean square of the relative error that rounding both operands adds to a product of normal values. A
# uniform error has 1 / sqrt(12) of its step. e4m3 has steps of 1/16 to 1/8 of a value, int8 has 254 for about
# 5.4 standard deviations, and int4, which rounds only the weights, has 15 for about 5.2.
QUANTIZATION_NOISE = {"fp8": 0.039, "int8": 0.009, "int4": 0.1}


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_a_quantised_projection_has_the_noise_of_its_format(backend, rng, quantize):
    x, weight, bias = (normal(rng, shape, "float16") for shape in [(50, 128), (200, 128), (200,)])
    weight[7] = 0
    framework = open_framework(backend.framework, device_of(backend), "float16")
    result = backend.float64(load_linear(framework, weight, bias, quantize)(framework.array(x)))
    product = x.astype(np.float64) @ weight.T.astype(np.float64)
    noise = np.linalg.norm(result - bias - product) / np.linalg.norm(product)
    assert noise == pytest.approx(QUANTIZATION_NOISE[quantize], rel=0.15)


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_quantised_logits_stay_near_the_others(backend, quantizable_model, quantize):
    model, prompts = quantizable_model, tuple(TINY_PROMPTS)
    exact = reference_logits(model, prompts, "float32")
    job = Job(backend, model, prompts, "float16", quantize=quantize)
    error = np.linalg.norm(job.logits_along(reference_texts(model, prompts)[1]) - exact) / np.linalg.norm(
        exact
    )
    # Each of two layers adds the noise of seven projections: q, k, v, the output, gate, up and down.
    expected = math.sqrt(2 * 7) * QUANTIZATION_NOISE[quantize]
    assert expected / 2 < error < 1.25 * expected


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_the_command_quantises(run_main, quantizable_model, quantize):
    output = run_main("--model", quantizable_model, "--prompt", "w5 w6", "--quantize", quantize)
    assert f"(numpy, cpu, {'bfloat16' if quantize == 'int4' else 'float32'}, {quantize})" in output


@on(framework="numpy")
def test_any_of_several_eos_ids_ends_a_completion(backend, tiny_copy):
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[])
    endless = Job(backend, tiny_copy, TINY_PROMPTS).completions()
    eos_ids = [endless[0][2], endless[1][4]]
    edit_json(tiny_copy / "generation_config.json", eos_token_id=eos_ids)
    completions = Job(backend, tiny_copy, TINY_PROMPTS).completions()
    assert completions == reference_texts(tiny_copy, tuple(TINY_PROMPTS))[1]
    assert len(completions[0]) <= 3
    assert len(completions[1]) <= 5


@on(framework="numpy")
def test_a_completion_ends_with_the_context(backend, tiny_model):
    (completion,) = Job(backend, tiny_model, ["w5 " * (TINY_CONTEXT - 1)]).completions()
    assert len(completion) == 2


@on(framework="numpy")
def test_sampling_follows_the_seed_and_not_the_batching(backend, tiny_model):
    def sample(**options):
        return Job(backend, tiny_model, TINY_PROMPTS[:1] * 4, temperature=1.0, **options).completions()

    completions = sample(seed=1)
    assert len(set(map(tuple, completions))) == 4
    assert sample(seed=1, token_budget=2) == completions != sample(seed=2)
    greedy = Job(backend, tiny_model, TINY_PROMPTS[:1] * 4).completions()
    assert sample(top_k=1) == sample(top_p=0.0) == greedy != sample(top_k=5, top_p=0.9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "a prompt is empty"),
        (["--prompt", "w5 " * 129], "a prompt has 129 tokens, and the model's context holds 128"),
        (["--prompt", "w5", "--cache-pages", 1], "a request needs 2 pages, and the cache has 1"),
        (["--max-new-tokens", 0], "--max-new-tokens: 0 is not 1 or more"),
        (["--temperature", "nan"], "--temperature: nan is not a finite number"),
        (["--top-k", 0], "--top-k: 0 is not 1 or more"),
        (["--top-p", 1.5], "--top-p: 1.5 is not from 0 to 1"),
        (["--quantize", "int4"], "32, and the model, or a rank's share of it, has one of 80"),
        (["--quantize", "int4", "--dtype", "float32"], "int4 weights need bfloat16 or float16"),
        (["--device", "cuda"], "cannot run numpy on a GPU"),
    ],
)
def test_bad_options_are_refused(run_main, tiny_model, arguments, message):
    assert message in run_main("--model", tiny_model, *arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2', expected 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu', expected 'silu'"),
        ({"quantization_config": {"bits": 4}}, "has quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn', expected"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5, expected 1"),
        ({"hidden_size": None}, "config.json has no 'hidden_size'"),
        ({"head_dim": 20}, "head_dim is 20"),
        ({"mlp_bias": True}, "has no tensor model.layers.0.mlp.gate_proj.bias"),
        ({"intermediate_size": 64}, "gate_proj.weight is float32 (80, 128), expected"),
    ],
)
def test_unsupported_configs_are_refused(run_main, tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    assert message in run_main("--model", tiny_copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_or_truncated_file_is_named(run_main, tiny_copy, name):
    path = tiny_copy / name
    path.write_bytes(path.read_bytes()[:-10])
    assert f"{name} is damaged" in run_main("--model", tiny_copy)
    path.unlink()
    assert f"has no {name}" in run_main("--model", tiny_copy)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that gives only named files, from `folder`, and notes the revisions asked for."""
    import huggingface_hub

    hub = SimpleNamespace(folder=tmp_path / "0123abcd", revisions=[], failing=None)

    def download(model, name, revision):
        hub.revisions.append(revision)
        if name == hub.failing:
            raise OSError("the disk is full")
        if not (hub.folder / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError("not there")
        return str(hub.folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return hub


@pytest.mark.parametrize("max_shard_size", ["1GB", "100KB"])
def test_a_model_comes_from_one_commit_on_the_hub(hub, max_shard_size):
    save_tiny_model(hub.folder, max_shard_size, eos_token_id=7)
    (hub.folder / "generation_config.json").unlink()
    fetched, local = Checkpoint("owner/name"), Checkpoint(str(hub.folder))
    assert fetched.eos_ids == {7}
    for name in ["model.embed_tokens.weight", "lm_head.weight"]:
        np.testing.assert_array_equal(*(each.tensor(name, TINY_VOCABULARY, 128) for each in (fetched, local)))
    assert hub.revisions[0] is None
    assert set(hub.revisions[1:]) == {hub.folder.name}


def test_a_file_that_the_hub_does_not_give_is_named(hub, run_main, tiny_model):
    assert "did not give its config.json: not there" in run_main("--model", "owner/name")
    shutil.copytree(tiny_model, hub.folder)
    hub.failing = "generation_config.json"
    assert "did not give its generation_config.json: the disk is full" in run_main("--model", "owner/name")
