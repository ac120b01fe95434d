"""What a model declares comes first, `task` overrides every guess, and trials leave no trace."""

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn import functional

import headgauge as hg

IDS = torch.stack(tiny.token_rows([9] * 4))


def next_token_loss(logits):
    return functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).item()


class Cropped(tiny.HomeMade):
    def forward(self, ids):
        return super().forward(ids)[..., : tiny.VOCAB]


class LossOnly(tiny.HomeMade):
    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        return logits if targets is None else functional.cross_entropy(logits.mT, targets)


@pytest.mark.parametrize("kind", [Cropped, LossOnly])
def test_a_language_model_is_known_behind_its_conventions(kind):
    model = kind()
    if kind is Cropped:
        model.tokens, model.readout = nn.Embedding(128, 20), nn.Linear(20, 128)
    results = hg.ablate(tiny.sharpen(model), IDS, heads="L0H0")
    assert results.run.task == "causal"
    assert results.ablation.baseline == pytest.approx(next_token_loss(model(IDS)), abs=1e-5)


def test_a_named_task_takes_the_place_of_the_guess():
    model = tiny.uneven()
    tags = IDS % 7
    results = hg.ablate(model, [{"input_ids": IDS, "labels": tags}], task="tag", heads="L0H0")
    expected = functional.cross_entropy(model(IDS).mT, tags).item()
    assert results.run.task == "tag" and results.ablation.baseline == pytest.approx(expected)
    assert hg.attach(tiny.build("llama"), task="embed").spec.task.name == "embed"


@pytest.mark.parametrize(
    ("task", "why"), [("span", "a start and an end"), ("masked", "next token"), ("sort", "causal")]
)
def test_a_task_that_the_model_cannot_do_is_refused(task, why):
    with pytest.raises(hg.HeadgaugeError, match=why):
        hg.attach(tiny.build("llama"), task=task)


def test_a_decoder_classifier_without_a_padding_token_is_scored_and_pruned(make_tokenizer):
    tiny.build("llama", pad_token_id=None).save_pretrained("base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    tokenizer = make_tokenizer()
    rows = [{"text": "the good " * (1 + i), "label": i % 2} for i in range(12)]

    def loss(module):
        logits = [module(tokenizer(r["text"], return_tensors="pt").input_ids).logits for r in rows]
        return functional.cross_entropy(torch.cat(logits), torch.arange(12) % 2).item()

    cut, results = hg.prune(model, rows, eval_data=rows, tokenizer=tokenizer, fraction=0.25)
    assert results.run.task == "classify" and model.config.pad_token_id is None
    figures = results.pruning.before.loss, results.pruning.after.loss
    assert figures == pytest.approx((loss(model), loss(cut)), abs=1e-4)


def test_a_model_that_changes_itself_on_short_input_comes_back_as_it_was():
    sizes = {"block_size": 4, "num_random_blocks": 1, "max_position_embeddings": 64}
    config = transformers.BigBirdConfig(**tiny.TEXT | sizes | {"sep_token_id": 2})
    model = tiny.sharpen(transformers.BigBirdForSequenceClassification(config))
    ids, labels = torch.stack(tiny.token_rows([64] * 2)), torch.tensor([0, 1])
    expected = model(ids, labels=labels).loss.item()
    results = hg.ablate(model, [{"input_ids": ids, "labels": labels}], heads="L0H0")
    assert model.bert.attention_type == "block_sparse"
    assert results.ablation.baseline == pytest.approx(expected, abs=1e-5)


class MixedValues(tiny.Attention):
    def forward(self, x, extra):
        with self.wv.register_forward_hook(lambda _, __, v: 0.7 * v + extra):
            return super().forward(x)


class ValueEmbeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.values = nn.Embedding(tiny.VOCAB, 20), nn.Embedding(tiny.VOCAB, 18)
        self.layers = nn.ModuleList(MixedValues(20, 3, 6) for _ in range(2))
        self.readout = nn.Linear(20, tiny.VOCAB)

    def forward(self, ids):
        x = self.tokens(ids)
        for number, layer in enumerate(self.layers):
            x = x + layer(functional.layer_norm(x, (20,)), number * self.values(ids))
        return self.readout(x)


def test_layers_that_add_an_embedding_to_their_values_lack_only_the_gauge():
    model = tiny.sharpen(ValueEmbeddings())
    results = hg.ablate(model, IDS)
    assert [layer.value_gauge for layer in results.layers] == ["full", "none"]
    intact = next_token_loss(model(IDS))
    with model.layers[1].wo.register_forward_pre_hook(lambda _, a: a[0] * (torch.arange(18) >= 6)):
        expected = next_token_loss(model(IDS)) - intact
    assert results.ablation.delta[1][0] == pytest.approx(expected, abs=1e-5)
    pattern = hg.record(model, IDS)["L1H0"].pattern
    assert torch.allclose(pattern.sum(2), torch.ones(()), atol=1e-4) and pattern.min() > -1e-5


def test_a_pattern_names_every_head_that_matches():
    assert list(hg.record(tiny.build("gpt2"), IDS, heads="L1H*")) == [f"L1H{i}" for i in range(4)]
    crossing = hg.record(tiny.build("t5"), IDS, heads="cross.*")
    assert len(crossing) == 8 and all(name.startswith("cross.") for name in crossing)


def test_a_reranker_is_scored_on_triplets_and_on_labels_that_only_judge(make_tokenizer):
    config = transformers.BertConfig(**tiny.TEXT, num_labels=1)
    model = tiny.sharpen(transformers.BertForSequenceClassification(config))
    tokenizer = make_tokenizer("[BOS] $A [EOS]")
    triplets = [{"query": "the " * n, "positive": "good", "negative": "bad a"} for n in (1, 2, 3)]
    judged = [
        {"query": row["query"], "passage": row[side], "label": int(side == "positive")}
        for row in triplets
        for side in ("positive", "negative")
    ]
    pairs = [tokenizer(row["query"], row["passage"], return_tensors="pt") for row in judged]
    logits = torch.cat([model(**pair).logits[0] for pair in pairs])
    loss = functional.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0] * 3)).item()
    assert hg.ablate(model, triplets, tokenizer=tokenizer).ablation.baseline == pytest.approx(loss)
    unlabelled = [{"query": "of " * n, "passage": "the good of it"} for n in range(1, 20)]
    _, results = hg.prune(model, unlabelled, eval_data=judged, tokenizer=tokenizer, fraction=0.25)
    assert results.pruning.before.loss == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("family", ["MBart", "T5Gemma"])
def test_a_decoder_starts_as_in_the_librarys_own_loss(make_tokenizer, family):
    part = tiny.WIDE | {"num_hidden_layers": 1}
    settings = {
        "MBart": tiny.PAIRED | {"decoder_start_token_id": None},
        "T5Gemma": {"encoder": part, "decoder": part, "vocab_size": tiny.VOCAB},
    }[family]
    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    model = tiny.sharpen(model_class(model_class.config_class(**settings)))
    tokenizer = make_tokenizer("$A [EOS]")
    ids, labels = (tokenizer(text, return_tensors="pt").input_ids for text in ("the good", "a bad"))
    rows = [{"source": "the good", "target": "a bad"}]
    baseline = hg.ablate(model, rows, tokenizer=tokenizer, heads="dec.L0H0").ablation.baseline
    assert baseline == pytest.approx(model(ids, labels=labels).loss.item(), abs=1e-5)


def test_positions_of_features_may_be_tagged():
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True)
    model = tiny.sharpen(nn.Sequential(nn.Linear(10, 16), layer, nn.Linear(16, 5)))
    x, y = torch.randn(4, 9, 10), IDS % 5
    baseline = hg.ablate(model, [(x, y)], task="tag").ablation.baseline
    assert baseline == pytest.approx(functional.cross_entropy(model(x).mT, y).item(), abs=1e-5)


@pytest.mark.parametrize(("name", "call"), [("o_proj", hg.attach), ("v_proj", hg.regauge)])
def test_layers_that_share_a_module_are_refused_where_that_would_mislead(name, call):
    model = tiny.build("llama")
    first, _, last = (layer.self_attn for layer in model.model.layers)
    setattr(last, name, getattr(first, name))
    with pytest.raises(hg.HeadgaugeError, match="share"):
        call(model)


def test_a_slice_of_the_values_is_not_taken_for_values_with_something_added():
    config = transformers.CodeGenConfig(vocab_size=64, n_embd=64, n_head=4, n_layer=1, rotary_dim=4)
    with pytest.raises(hg.HeadgaugeError, match="No attention heads could be proved"):
        hg.attach(transformers.CodeGenForCausalLM(config))
