import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from PIL import Image
from scipy.io import wavfile

import headgauge as hg
from headgauge.data import text
from headgauge.data.options import DataOptions
from headgauge.data.read import read_data

CLEAN = 'text,label\n"the good, the bad",2\nNA,0\nit was a day,1\n'
RECORDS = [
    {"text": t, "label": n} for t, n in (("the good, the bad", 2), ("NA", 0), ("it was a day", 1))
]


@pytest.fixture(scope="module")
def read(folders):
    specs = {family: hg.attach(folder).spec for family, folder in folders.items()}

    def read(family, data, content=None, **options):
        if content is not None:
            Path(data).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_data(data, specs[family], DataOptions(**options))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.CSV", "Text;Label\nthe good, the bad;2\nNA;0\nit was a day;1"),
        ("a.csv", CLEAN.replace("text,label", " Sentence , LABEL ")),
        ("a.csv", "My reviews\n\n" + CLEAN.replace("NA,0\n", "NA,0\n,\n\n")),
        (
            "a.csv",
            CLEAN.replace(",2", ",Positive").replace(",0", ",negative").replace(",1", ",neutral"),
        ),
        ("a.csv", CLEAN.replace(",2", ",2.0")),
        ("a.tsv", "label\ttext\n2\tthe good, the bad\n0\tNA\n1\tit was a day\n"),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(read, name, content):
    clean = read("distilbert", "clean.csv", CLEAN)
    assert [int(clean.get(i).targets) for i in range(clean.size)] == [2, 0, 1]
    assert read("distilbert", name, content).fingerprint == clean.fingerprint


def test_parquet_frames_records_and_a_local_data_set(read, monkeypatch, tmp_path):
    expected = read("distilbert", "clean.csv", CLEAN).fingerprint
    Path("set").mkdir()
    pd.DataFrame(RECORDS).to_parquet("set/validation.parquet")
    for data in ("set/validation.parquet", pd.DataFrame(RECORDS), RECORDS):
        assert read("distilbert", data).fingerprint == expected
    monkeypatch.setattr(
        pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache"
    )
    assert read("distilbert", "hf:./set").fingerprint == expected


def test_stray_quotes_in_a_tsv_swallow_no_rows(read):
    assert read("distilbert", "a.tsv", 'text\tlabel\n"the good\t1\nbad " day\t0\nit\t2\n').size == 3


def test_skipped_and_cut_rows_are_counted(read):
    data = read("distilbert", "a.csv", f"text,label\ngood,\n,1\n{'a ' * 99},1\nbad,0\n")
    assert data.size == 2
    assert sorted(data.notes) == [
        "1 row was cut to 80 tokens.",
        "1 row was skipped for lack of a label.",
        "1 row was skipped for lack of a text.",
    ]


@pytest.mark.parametrize(
    ("family", "name", "content", "message"),
    [
        ("distilbert", "a.csv", "review,stars\ngood,1\n", "found: review, stars.*text_column="),
        ("distilbert", "a.csv", "text,label\ngood,happy\n", "labels="),
        ("distilbert", "a.csv", "text,label\ngood,3\n", "numbered 0 to 2"),
        ("distilbert", "a.csv", "text,label\ngood, or bad,1\n", "Line 2"),
        ("distilbert", "a.csv", "text,label\n", "no rows"),
        ("distilbert", "a.jsonl", '{"text": "a"}\n{"te', "Line 2"),
        ("gpt2", "a.txt", "café au lait".encode("utf-16"), "not UTF-8"),
        ("gpt2", "a.txt", "", "is empty"),
        ("gpt2", "a.npy", "words", "not a .npy"),
        ("gpt2", "a.docx", "words", "not a kind of file"),
        ("gpt2", "missing.txt", None, "no file or folder"),
        ("vit", "a.txt", "words", "folder of images"),
    ],
)
def test_what_cannot_be_read_names_its_cause(read, family, name, content, message):
    with pytest.raises(hg.HeadgaugeError, match=message):
        read(family, name, content)


@pytest.mark.parametrize("cell", [["a", "day"], {"en": "a day"}])
@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"Sentence": "the good"}, "Sentence"),
        ({"text": "the good"}, "hypothesis"),
        ({"prompt": "it was", "answer": "good"}, "prompt"),
    ],
)
def test_a_list_or_dict_in_a_text_cell_is_refused_by_row_and_column(read, row, column, cell):
    lines = "\n".join(map(json.dumps, [row, row | {column: cell}]))
    message = f"'{column}' in line 2 of a.jsonl .* {type(cell).__name__}, and text is needed"
    with pytest.raises(hg.HeadgaugeError, match=message):
        read("gpt2", "a.jsonl", lines)


def test_numbers_are_text_and_unused_columns_may_hold_anything(read):
    clean = [{"prompt": "it was", "answer": "53"}]
    rows = [{"id": [1], "prompt": "it was", "answer": 53, "source": {"page": 4}}]
    data = read("gpt2", rows)
    assert data.fingerprint == read("gpt2", clean).fingerprint
    assert data.info.unused_columns == ("id", "source")


def test_later_records_may_have_other_keys_than_the_first(read):
    rows = [{"text": "the good"}, {"sentence": "it was", "text_pair": "a day"}]
    assert read("gpt2", rows).fingerprint == read("gpt2", ["the good", "it was a day"]).fingerprint


def test_token_files_are_used_as_given_and_checked(read):
    ids = np.arange(60, dtype=np.uint16).reshape(6, 10)
    np.save("ids.npy", ids)
    assert read("gpt2", "ids.npy").batch(range(6)).inputs["input_ids"].tolist() == ids.tolist()
    assert read("gpt2", "ids.npy", batches=2, batch_size=2).size == 4
    assert read("gpt2", ids.ravel(), seq_len=7).size == 8
    for wrong, message in ((ids + 60, "token id 97"), (np.ones((1, 81), int), "at most 80")):
        with pytest.raises(hg.HeadgaugeError, match=message):
            read("gpt2", wrong)


def test_windows_are_spread_over_a_large_file_that_is_not_read_whole(read, monkeypatch):
    monkeypatch.setattr(text, "_READ_WHOLE_BYTES", 1000)
    monkeypatch.setattr(text, "read_utf8", None)
    data = read("gpt2", "big.txt", "good " * 9000 + "bad é " * 7500, seq_len=10)
    good = data.spec.tokenizer.convert_tokens_to_ids("good")
    assert [good in data.get(i).inputs["input_ids"] for i in range(8)] == [True] * 4 + [False] * 4


def test_sentence_pairs_and_paired_text(read):
    table = "text,text_pair\nthe good,a bad day\n"
    assert (
        read("bert", "a.csv", table).get(0).inputs["token_type_ids"].tolist() == [0] * 4 + [1] * 4
    )
    data = read("t5", "a.csv")
    assert data.get(0).targets.tolist() == data.spec.tokenizer("a bad day")["input_ids"]


def test_chat_messages_score_the_assistant_alone(make_tokenizer):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}: {{ m.content }} . {% endfor %}{{ ':' if add_generation_prompt }}"
    )
    turns = zip(["user", "assistant"] * 2, ["the a", "good", "it", "bad bad"], strict=True)
    rows = [{"messages": [{"role": role, "content": words} for role, words in turns]}]
    spec = hg.attach(tiny.build("gpt2"), tokenizer=tokenizer).spec
    example = read_data(rows, spec, DataOptions()).get(0)
    assert tokenizer.decode(example.targets[example.masks["main"]]).split() == [
        "good",
        ".",
        "bad",
        "bad",
        ".",
    ]


def test_images_as_people_save_them(read):
    grey = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
    turned = Image.Exif()
    turned[0x0112] = 6
    Path("pictures/3").mkdir(parents=True)
    grey.convert("RGB").save("pictures/3/a.png")
    grey.save("pictures/3/b.PNG")
    grey.convert("RGBA").save("pictures/3/c.png")
    grey.convert("CMYK").save("pictures/3/d.TIFF")
    grey.rotate(90).save("pictures/3/e.png", exif=turned)
    for stray in ("Thumbs.db", "3/._a.png"):
        Path("pictures", stray).write_text("x")
    data = read("vit", "pictures")
    batch = data.batch(range(data.size))
    assert batch.targets.tolist() == [3] * 5 and "1 other file was passed over." in data.notes
    assert all(
        torch.equal(image, batch.inputs["pixel_values"][0])
        for image in batch.inputs["pixel_values"]
    )
    Path("pictures/metadata.csv").write_text("file_name,label\n3/b.PNG,cat\n3/a.png,ant\n")
    with pytest.raises(hg.HeadgaugeError, match="labels="):
        read("vit", "pictures")
    named = read("vit", "pictures", labels=["ant", "bee", "cat", "dog", "eel"])
    assert named.batch([0, 1]).targets.tolist() == [2, 0]


def test_wav_files_with_transcripts(make_tokenizer):
    import transformers

    Path("speech").mkdir()
    tone = np.sin(np.arange(4000) / 9)
    wavfile.write("speech/a.wav", 8000, (np.stack([tone, tone], 1) * 16000).astype(np.int16))
    Path("speech/metadata.csv").write_text("file_name,transcription\na.wav,a good day\n")
    processor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    model = tiny.build("whisper", max_source_positions=50)
    results = hg.ablate(model, "speech", tokenizer=make_tokenizer(), processor=processor)
    assert results.ablation.n_scored == 3 and len(results.ablation.top()) == 24


def test_a_multilingual_speech_model_gets_the_rows_language_or_the_one_that_it_hears():
    languages = ["<|en|>", "<|zh|>", "<|de|>"]
    special = ["<|endoftext|>", "<|startoftranscript|>", *languages, "<|transcribe|>"]
    words = [*"abcdefghijĠ", *special, "<|notimestamps|>"]
    ids = {word: i for i, word in enumerate(words)}
    model = tiny.build("whisper", decoder_start_token_id=ids["<|startoftranscript|>"])
    model.generation_config.lang_to_id = {language: ids[language] for language in languages[1:]}
    model.generation_config._from_model_config = False
    model.save_pretrained("whisper")
    transformers.WhisperTokenizer(vocab=ids, merges=[]).save_pretrained("whisper")
    sizes = {"feature_size": 8, "sampling_rate": 1000, "hop_length": 50, "n_fft": 100}
    transformers.WhisperFeatureExtractor(**sizes, chunk_length=1).save_pretrained("whisper")
    Path("speech").mkdir()
    wavfile.write("speech/a.wav", 1000, np.sin(np.arange(900)).astype(np.float32))
    Path("speech/metadata.csv").write_text(
        "file_name,text,language\na.wav,a,en-GB\na.wav,b,German\na.wav,c,\n"
    )

    attached = hg.attach("whisper")
    data = read_data("speech", attached.spec, DataOptions())

    heard = words[int(model.detect_language(data.get(2).inputs["input_features"][None]))]
    for i, language in enumerate(["<|en|>", "<|de|>", heard]):
        prefix = [words[token] for token in data.get(i).inputs["decoder_input_ids"][:4]]
        assert prefix == ["<|startoftranscript|>", language, "<|transcribe|>", "<|notimestamps|>"]
