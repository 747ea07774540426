"""Transformers' models with kernrt's attention, under torch.compile."""

import pytest

from backends import on
from test_transformers import additive, random_mask, real_logits
from transformers_models import Models, torch, transformers


@pytest.fixture
def graphs():
    """A compiler that notes how often each graph plans, and runs it functionalised."""

    class Graphs(list):
        def compiler(self, graph, inputs):
            self.append(sum("plan_update" in str(node.target) for node in graph.graph.nodes))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    yield Graphs()
    torch.compiler.reset()


@on(framework="torch")
def test_a_whole_model_is_one_graph_that_plans_once(backend, graphs):
    models = Models(backend, "llama", num_hidden_layers=2)
    compiled = torch.compile(models.ours, backend=graphs.compiler, fullgraph=True)
    for lengths in [(19, 7, 12), (11, 13, 2), (5, 30, 17)]:
        run = real_logits(models.padded("left", lengths))
        with torch.no_grad():
            models.check(run, ours=run(compiled))
    # The second has symbolic lengths.
    assert graphs == [1, 1]


@on(framework="torch")
def test_generation_with_a_static_cache_and_windows(backend, graphs):
    models = Models(backend, "gemma2")
    models.ours.forward = torch.compile(models.ours.forward, backend=graphs.compiler, fullgraph=True)
    models.check_generation(models.padded("left"), 3, cache_implementation="static", disable_compile=True)
    assert set(graphs) == {2}


@on(framework="torch")
def test_a_mask_of_the_caller(backend, graphs):
    models = Models(backend, "llama", num_hidden_layers=1)
    ids, visible = models.tokens(2, 21), random_mask(models, 2, 21)
    compiled = torch.compile(models.ours, backend=graphs.compiler, fullgraph=True)
    with torch.no_grad():
        ours = compiled(ids, attention_mask=additive(visible, models.dtype)).logits
        models.check(lambda model: model(ids, attention_mask=additive(visible, model.dtype)).logits, ours)
        if not backend.on_gpu:  # A failed assertion would end the GPU's context.
            with pytest.raises(RuntimeError, match="attention_mask holds a bias"):
                compiled(ids, attention_mask=additive(visible, models.dtype, -1.0))


@on(framework="torch", gpu=True)
def test_generate_compiles_its_decode_into_a_cuda_graph(backend, graphs):
    models = Models(backend, "llama")
    config = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    models.check_generation(models.padded("left"), cache_implementation="static", compile_config=config)
    assert hasattr(models.ours, "_compiled_call")
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
