"""Patched edges, on every family whose residual stream is a sum."""

import pytest
import tiny
import torch
from circuits import by_hand
from conformance import EXPECTED
from torch import nn

import headgauge as hg
from headgauge.engine.variants.edges import CircuitPatch, EdgePatch, SourceRecorder
from headgauge.engine.variants.graph import Graph
from headgauge.models.layout.residual import find_stream

IDS, OTHER = (torch.stack(tiny.token_rows([9] * 2, seed)) for seed in (0, 1))
POST_NORM = ("bert", "bert-bare", "roberta", "distilbert")
SEVERAL_STREAMS = ("clip", "siglip", "t5", "bart", "whisper")
SUMS = [family for family in EXPECTED if family not in POST_NORM + SEVERAL_STREAMS]


class Stock(nn.Module):
    """PyTorch's own layers, with the sequence first."""

    def __init__(self):
        super().__init__()
        self.tokens, self.readout = nn.Embedding(tiny.VOCAB, 32), nn.Linear(32, tiny.VOCAB)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 4, 40, norm_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x, mask = self.tokens(ids.T), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for layer in self.layers:
            x = layer(x, src_mask=mask)
        return self.readout(x.transpose(0, 1))


DISCOVERED = {
    "uneven": tiny.uneven,
    "no W_O": tiny.no_output_projection,
    "stock": lambda: tiny.sharpen(Stock()),
    "scaled": lambda: tiny.sharpen(
        tiny.tf.GraniteForCausalLM(tiny.tf.GraniteConfig(**tiny.GROUPED, residual_multiplier=0.3))
    ),
}


@pytest.mark.parametrize("family", [*SUMS, *DISCOVERED])
@torch.no_grad()
def test_all_edges_none_and_one(family):
    model = hg.attach(DISCOVERED.get(family, lambda: tiny.build(family))())
    own, other = {"input_ids": IDS}, {"input_ids": OTHER}
    if "pixel_values" in model.example:
        own, other = ({"pixel_values": x} for x in torch.randn(2, 2, 3, 16, 16))

    def run(inputs, rewiring):
        with rewiring.applied(model, 2):
            return model.run(inputs)

    with model.evaluating():
        graph = Graph(find_stream(model, own))
        donor, recorded = SourceRecorder(graph), SourceRecorder(graph)
        expected = [run(own, recorded), run(other, donor)]
        # With only the heads' and MLPs' edges to the output, all of them read the counterfactual.
        last_edges = torch.zeros(graph.edges.shape)
        last_edges[-1, 1:] = 1
        for kept, wanted in zip((graph.edges.float(), last_edges), expected, strict=True):
            rebuilt = run(own, CircuitPatch(graph, kept, donor))
            torch.testing.assert_close(rebuilt, wanted, atol=2e-4, rtol=0)
        if family in DISCOVERED or "input_ids" not in own:
            return
        shift = by_hand.written(model, 0, 1, OTHER) - by_hand.written(model, 0, 1, IDS)
        source = graph.sources.index(f"{model.layers[0].name}H1")
        for role in "qkv":
            weights = torch.zeros(graph.edges.shape)
            target = [t[:2] for t in graph.targets].index((f"{model.layers[1].name}H3", role))
            weights[target, source] = 1
            wanted = by_hand.with_edge(model, IDS, shift, 1, 3, role)
            for rewiring in (
                EdgePatch(graph, weights, donor.values - recorded.values),
                CircuitPatch(graph, graph.edges.float() - weights, donor),
            ):
                torch.testing.assert_close(run(own, rewiring), wanted, atol=2e-4, rtol=0)
            assert (wanted - expected[0]).abs().max() > 1e-3


@pytest.mark.parametrize(("family", "n_edges"), [("gpt2", 262), ("gptj", 250)])
def test_an_mlp_beside_attention_does_not_read_it(family, n_edges):
    model = hg.attach(tiny.build(family))
    with model.evaluating():
        assert Graph(find_stream(model, model.example)).edges.sum() == n_edges


@pytest.mark.parametrize(("family", "why"), [("bert", "post-norm"), ("t5", "several stacks")])
def test_other_streams_are_refused_with_the_reason(family, why):
    model = hg.attach(tiny.build(family))
    with model.evaluating(), pytest.raises(hg.Unsupported, match=why):
        find_stream(model, model.example)
