"""examples/cpp, built with CMake, against `transformers`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fresh_process
import generate
import kernrt
import native_programs
from backends import on

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY, CONTEXT, NEW_TOKENS = 96, 128, 14
PROMPTS = [[(7 * i + length) % VOCABULARY for i in range(length)] for length in (5, 70, 1, 19)]
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = [
        f"-Dkernrt_DIR={fresh_process.python('-m', 'kernrt', '--cmake-dir').strip()}",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DCMAKE_BUILD_TYPE=Debug",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wpedantic -Werror -D_GLIBCXX_ASSERTIONS",
        "-DCMAKE_UNITY_BUILD=ON",
    ]
    source = native_programs.ROOT / "examples/cpp"
    for arguments in (["-S", source, "-B", folder, "-G", "Ninja", *options], ["--build", folder]):
        native_programs.run(shutil.which("cmake", path=path), *arguments, PATH=path, timeout=900)
    return folder / "generate"


def save_model(folder, max_shard_size="1GB", stored_as=torch.float32, **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        max_position_embeddings=CONTEXT,
        eos_token_id=None,
        **sizes | changes,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.1)
    model.to(stored_as).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(saved_model, tmp_path):
    return shutil.copytree(saved_model, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def complete(program, model, *options, prompts=PROMPTS):
    ids = [word for prompt in prompts for word in ("--ids", ",".join(map(str, prompt)))]
    output = native_programs.run(program, "--model", model, *ids, "--max-new-tokens", NEW_TOKENS, *options)
    return [[int(id) for id in line.split(",")] for line in output.splitlines()]


def refusal(program, model, *options):
    command = [program, "--model", model, "--ids", "5", *map(str, options)]
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert (finished.returncode, finished.stdout, finished.stderr[:7]) == (1, "", "error: "), finished
    return finished.stderr


def logits_along(model, completions, prompts=PROMPTS, dtype=torch.float32):
    """Those of `transformers` before each new token, `[prompts, NEW_TOKENS, vocabulary]`."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    texts = [prompt + completion[:-1] for prompt, completion in zip(prompts, completions, strict=True)]
    with torch.no_grad():
        return torch.stack(
            [reference(torch.tensor([text])).logits[0, -NEW_TOKENS:] for text in texts]
        ).float()


@pytest.mark.parametrize(
    ("saved_with", "config_changes"),
    [
        pytest.param({}, {}, id="plain"),
        pytest.param({"max_shard_size": "100KB", "stored_as": torch.bfloat16}, {}, id="sharded-bfloat16"),
        pytest.param({"tie_word_embeddings": True, "stored_as": torch.float16}, {}, id="tied-float16"),
        pytest.param({"attention_bias": True, "head_dim": 32}, {}, id="attention-bias"),
        pytest.param(
            {"mlp_bias": True, "num_key_value_heads": 2},
            {"num_key_value_heads": None, "head_dim": None},
            id="mlp-bias",
        ),
        pytest.param({"rope_parameters": LLAMA3_SCALING | {"rope_theta": 300.0}}, {}, id="llama3"),
        pytest.param(
            {},
            {"rope_parameters": None, "rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 4.0}},
            id="old-linear",
        ),
    ],
)
def test_greedy_tokens_equal_those_of_transformers(program, tmp_path, saved_with, config_changes):
    model = save_model(tmp_path, **saved_with)
    edit_json(model / "config.json", **config_changes)
    completions = complete(program, model)
    assert completions == logits_along(model, completions).argmax(-1).tolist()
    for budget in (24, 3):
        assert complete(program, model, "--token-budget", budget) == completions


@on(framework="torch")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_16_bit_tokens_are_among_the_likeliest_but_for_rounding(backend, program, tmp_path, dtype, top_k):
    model = save_model(tmp_path, attention_bias=True, rope_parameters=LLAMA3_SCALING | {"rope_theta": 300.0})
    options = ["--device", "cuda" if backend.on_gpu else "cpu", "--dtype", dtype, "--token-budget", 24]
    completions = complete(program, model, *options, *["--top-k", top_k] * (top_k > 1))
    exact = logits_along(model, completions)
    rounding = (logits_along(model, completions, dtype=getattr(torch, dtype)) - exact).abs().max()
    chosen = exact.gather(2, torch.tensor(completions)[..., None])[..., 0]
    # One logit may be rounded up, and its rival down.
    assert (chosen >= exact.topk(top_k).values[..., -1] - 2 * rounding).all()
    assert (chosen < exact.amax(-1)).float().mean() == pytest.approx(0.5 if top_k > 1 else 0, abs=0.25)


def test_sampled_tokens_equal_those_drawn_in_python(program, model):
    options = ["--temperature", 1.5, "--top-k", 20, "--top-p", 0.8, "--seed", 11, "--token-budget", 24]
    completions = complete(program, model, *options)
    seeds = torch.arange(11, 11 + len(PROMPTS)).repeat_interleave(NEW_TOKENS)
    lengths = torch.cat([len(prompt) + torch.arange(NEW_TOKENS) for prompt in PROMPTS])
    logits = logits_along(model, completions).flatten(0, 1)
    drawn = kernrt.sample(logits, seed=seeds, offset=lengths, temperature=1.5, top_k=20, top_p=0.8)
    assert completions == drawn.view(-1, NEW_TOKENS).tolist() != complete(program, model)


def test_the_real_model(program):
    from huggingface_hub import hf_hub_download

    if not (folder := os.environ.get("KERNRT_TEST_MODEL")):
        for file in ("config.json", "model.safetensors"):
            folder = Path(hf_hub_download(generate.DEFAULT_MODEL, file)).parent
    # The page's prompt is "The capital of France is".
    page = (native_programs.ROOT / "docs/c.md").read_text()
    prompt = [int(id) for id in re.search(r"--ids ([\d,]+)", page)[1].split(",")]
    prompts = [prompt, prompt[:2]]
    completions = complete(program, folder, prompts=prompts)
    assert completions == logits_along(folder, completions, prompts).argmax(-1).tolist()


def test_it_needs_no_python_and_explains_itself(program):
    assert "libpython" not in native_programs.run("ldd", program)
    assert native_programs.run(program, "--help").startswith("usage: generate")


def test_a_completion_ends_at_an_eos_id_or_with_the_context(program, model):
    endless = complete(program, model)
    for file, eos in [
        ("config.json", endless[2][1]),
        ("generation_config.json", [endless[0][2], endless[1][4]]),
    ]:
        edit_json(model / file, eos_token_id=eos)
        ids = eos if isinstance(eos, list) else [eos]
        ends = [next((at + 1 for at, id in enumerate(each) if id in ids), None) for each in endless]
        assert complete(program, model) == [each[:end] for each, end in zip(endless, ends, strict=True)]
    edit_json(model / "generation_config.json", eos_token_id=[])
    assert list(map(len, complete(program, model, prompts=[[5] * (CONTEXT - 1), [5] * CONTEXT]))) == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ids", ""], "--ids has '', expected an integer"),
        (["--ids", "1,,2"], "--ids has '', expected an integer"),
        (["--ids", "1,-2"], "--ids has '-2', expected an integer from 0"),
        (["--ids", "1.5"], "--ids has '1.5'"),
        (["--ids", "9" * 30], "--ids has '999"),
        (["--ids", VOCABULARY], "a prompt has token 96, and the model knows only 96"),
        (["--ids", "5," * CONTEXT + "5"], "a prompt has 129 tokens, and the model's context holds 128"),
        (["--ids"], "--ids has no value"),
        (["--prompt", "Hello"], "--prompt is not an option"),
        (["--model", ""], "--model and --ids are needed"),
        (["--max-new-tokens", 0], "--max-new-tokens has '0', expected an integer from 1"),
        (["--temperature", "nan"], "--temperature has 'nan', expected a number"),
        (["--top-p", 1.5], "--top-p has '1.5', expected a number from 0 to 1"),
        (["--device", "tpu"], "expected cpu or cuda"),
        (["--dtype", "int8"], "expected float32, bfloat16 or float16"),
        (["--device", "cuda", "--dtype", "float32"], "expected bfloat16 or float16 on a GPU"),
    ],
)
def test_bad_options_are_refused(program, saved_model, options, message):
    assert message in refusal(program, saved_model, *options)


def test_a_missing_gpu_is_named(program, saved_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "cannot use --device cuda: " in refusal(program, saved_model, "--device", "cuda")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type "gpt2", expected llama'),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu", expected silu'),
        ({"quantization_config": {"bits": 4}}, "has quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type "yarn", expected'),
        ({"rope_parameters": {"rope_type": "linear"}}, "has no rope_parameters.factor"),
        ({"rope_parameters": 3}, "rope_parameters 3, expected an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5, expected 1"),
        ({"hidden_size": None}, "config.json has no hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads 0, expected an integer from 1"),
        ({"vocab_size": "96"}, 'vocab_size "96", expected an integer'),
        ({"vocab_size": 2**30}, "expected [1073741824,128] by config.json"),
        ({"num_hidden_layers": 2**30}, "has no tensor model.layers.2."),
        ({"rms_norm_eps": -1}, "rms_norm_eps -1, expected a positive number"),
        ({"head_dim": 20}, "head_dim is 20"),
        ({"mlp_bias": True}, "has no tensor model.layers.0.mlp.gate_proj.bias"),
        ({"mlp_bias": 1}, "mlp_bias 1, expected true or false"),
    ],
)
def test_unsupported_configs_are_refused(program, model, changes, message):
    edit_json(model / "config.json", **changes)
    assert message in refusal(program, model)


def split_safetensors(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def write_safetensors(path, header, data):
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "I32"}, 'dtype "I32", expected F32, BF16 or F16'),
        ({"dtype": "F16"}, "expected 24576 bytes between them"),
        ({"shape": [128, 96]}, "shape [128,96], expected [96,128]"),
        ({"shape": None}, f"has no {HEAD}.shape"),
        ({"data_offsets": [0]}, "expected a beginning and an end"),
        ({"data_offsets": [-49152, 0]}, "data_offsets[0] -49152, expected an integer from 0"),
        ({"data_offsets": [2**63 - 1 - 49152, 2**63 - 1]}, f"is damaged: it ends before {HEAD} does"),
    ],
)
def test_bad_entries_of_tensors_are_refused(program, model, changes, message):
    header, data = split_safetensors(path := model / "model.safetensors")
    header[HEAD] |= changes
    write_safetensors(path, json.dumps(header).encode(), data)
    assert message in refusal(program, model)


def test_weights_that_are_nan_are_refused(program, model):
    header, data = split_safetensors(path := model / "model.safetensors")
    write_safetensors(path, json.dumps(header).encode(), b"\xff" * len(data))
    assert "the logits are NaN" in refusal(program, model)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_damaged_file_is_named(program, model, name):
    path = model / name
    whole = path.read_bytes()
    texts = [
        b"[]",
        b"[" * 10**6,
        b'{"\\"":' * 10**5,
        b'{"a":"\\',
        b'{"a":"\\u12',
        b'{"a":-',
        b'{"a":tr',
        b"\xff" * 9,
    ]
    for content in [whole[:length] for length in (0, 7, 30, len(whole) // 2, -3)] + texts:
        path.write_bytes(content)
        assert f"{name} is damaged" in refusal(program, model)
    for text in texts * (name == "model.safetensors"):
        write_safetensors(path, text, b"")
        assert f"{name} is damaged" in refusal(program, model)


def test_a_missing_file_or_shard_is_named(program, tmp_path):
    assert f"there is no file {tmp_path}/config.json" in refusal(program, tmp_path)
    model = save_model(tmp_path, "100KB")
    index = model / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    for shard, message in [
        ("absent.safetensors", f"there is no file {model}/absent.safetensors"),
        (f"../{model.name}/{shards[HEAD]}", "expected a file in the same folder"),
        (min(set(shards.values()) - {shards[HEAD]}), f"has no {HEAD}"),
    ]:
        edit_json(index, weight_map=shards | {HEAD: shard})
        assert message in refusal(program, model)
    index.unlink()
    assert f"there is no file {model}/model.safetensors" in refusal(program, model)
