"""Small tokenizers and chat templates, in the styles that published models use."""

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "Ana left Paris in the year 1753, and the cat sat on the mat.",
    "Who left Paris? The capital of France is Paris.\nuser assistant system tool think",
] * 9
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<lang>", "<sop>", "<|start|>", "<|end|>"]


def _trained(kind):
    if kind in ("bytes", "bytes with a space"):
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "bytes")
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        inner = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
        inner.decoder = decoders.Metaspace(prepend_scheme=kind)
        alphabet = [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 50,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator(CORPUS, trainer)
    return inner


def _word_pieces(lower_case):
    letters = [chr(code) for code in range(33, 127)]
    pieces = [*SPECIAL, "the", "left", "par", "Par", "##is", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    inner.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.decoder = decoders.WordPiece()
    inner.add_special_tokens(SPECIAL)
    return inner


def _wrapped(inner, single="$A", pair="$A $B:1", **settings):
    ids = [(token, inner.token_to_id(token)) for token in SPECIAL]
    inner.post_processor = processors.TemplateProcessing(single, pair, ids)
    usual = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **usual | settings)


_BERT = {
    "single": "<s> $A </s>",
    "pair": "<s> $A </s> $B:1 </s>:1",
    "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
}
TOKENIZERS = {
    "gpt2": lambda: _wrapped(_trained("bytes")),
    "qwen": lambda: _wrapped(_trained("bytes"), bos_token=None),
    "llama3": lambda: _wrapped(_trained("bytes"), "<s> $A", "<s> $A <s> $B"),
    "llama2": lambda: _wrapped(_trained("first"), "<s> $A", "<s> $A <s> $B"),
    "gemma": lambda: _wrapped(_trained("never"), "<s> $A", "<s> $A <s> $B", padding_side="left"),
    "xglm": lambda: _wrapped(_trained("always"), "</s> $A", "</s> $A </s> </s> $B"),
    "glm": lambda: _wrapped(_trained("bytes"), "<lang> <sop> $A", "<lang> <sop> $A $B"),
    "roberta": lambda: _wrapped(_trained("bytes"), "<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "longformer": lambda: _wrapped(_trained("bytes with a space"), **_BERT),
    "t5": lambda: _wrapped(_trained("always"), "$A </s>", "$A </s> $B </s>", bos_token=None),
    "nllb": lambda: _wrapped(_trained("always"), "<lang> $A </s>", "<lang> $A $B </s>"),
    "xlnet": lambda: _wrapped(
        _trained("always"), "$A </s> <s>", "$A </s> $B:1 </s>:1 <s>:2", truncation_side="left"
    ),
    "bert-uncased": lambda: _wrapped(_word_pieces(lower_case=True), **_BERT),
    "bert-cased": lambda: _wrapped(_word_pieces(lower_case=False), **_BERT),
    "byt5": transformers.ByT5Tokenizer,  # Written in Python, so it knows no offsets.
}

# In each template, « and » enclose what the assistant writes.
_EACH = "{% for m in messages %}{% if m.role == 'assistant' %}"
_OTHERS, _END = "{% else %}", "{% endif %}{% endfor %}"
_IF_ASKED = "{% if add_generation_prompt %}"
_CHATML_OTHERS = _OTHERS + "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\n' }}" + _END
_CHATML_ASKING = _IF_ASKED + "<|start|>assistant{{ '\n' }}"
_CHATML = _EACH + "<|start|>assistant{{ '\n' }}«{{ m.content }}<|end|>{{ '\n' }}»" + _CHATML_OTHERS
_INSTRUCT = _EACH + "« {{ m.content }}</s>»" + _OTHERS
TEMPLATES = {
    "chatml": ("qwen", _CHATML + _CHATML_ASKING + "{% endif %}"),
    "opened": ("llama3", "<s>" + _CHATML + _CHATML_ASKING + "{% endif %}"),
    "default system": (
        "gpt2",
        "{% if messages[0].role != 'system' %}<|start|>system Be kind.<|end|>{% endif %}"
        + (_CHATML + _CHATML_ASKING + "{% endif %}"),
    ),
    "instruct": ("gemma", "<s>" + _INSTRUCT + "[INST] {{ m.content }} [/INST]" + _END),
    "ended": ("llama2", _CHATML + _CHATML_ASKING + "{% else %}</s>{% endif %}"),  # As Phi's.
    "thinking": (  # As Qwen3's, which writes only the last reply with its reasoning.
        "qwen",
        _EACH
        + "<|start|>assistant{{ '\n' }}«{% if loop.last %}<think></think>{{ '\n' }}{% endif %}"
        + "{{ m.content }}<|end|>{{ '\n' }}»"
        + (_CHATML_OTHERS + _CHATML_ASKING + "{% endif %}"),
    ),
}


def with_template(name, *, marking_replies):
    """Returns a tokenizer with one of the templates, which may tell the library its replies."""
    style, template = TEMPLATES[name]
    opening, closing = ("{% generation %}", "{% endgeneration %}") if marking_replies else ("", "")
    tokenizer = TOKENIZERS[style]()
    tokenizer.chat_template = template.replace("«", opening).replace("»", closing)
    return tokenizer
