import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.io import wavfile

import headgauge as hg
from headgauge.data.read import check_exists

TEXTS = ["the cat", "who sat", "good"]
TAGS = ["O", "B-LOC", "B-PER"]
PICTURES = {
    "modalities": ("image",),
    "processor": lambda im: torch.tensor(np.array(im)).permute(2, 0, 1).float(),
}


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


def pets(datasets):
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, -1], "idx": [7, 8, 9]})
    return data.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))


def test_texts_in_any_container(read_as, pieces, datasets):
    data = pets(datasets)
    containers = [
        *({"text": TEXTS}, data[:3], data["text"], pd.Series(TEXTS, index=[4, 5, 6])),
        *(np.array(TEXTS), iter(TEXTS), data.with_format("torch"), data.to_iterable_dataset()),
        datasets.DatasetDict(train=data.select([0]), test=data),
        torch.utils.data.DataLoader(data, batch_size=2),
        pieces(TEXTS, return_token_type_ids=False),
    ]
    for container in containers:
        read = read_as("embed", container)
        ids = [read.get(i).inputs["input_ids"].tolist() for i in range(read.size)]
        assert ids == pieces(TEXTS)["input_ids"]


def test_class_labels_are_matched_by_name(read_as, pieces, datasets):
    data = pets(datasets)
    Path("set").mkdir()
    data.to_parquet("set/train.parquet")
    tokenised = data.map(lambda row: pieces(row["text"]))
    for source in (
        data,
        tokenised,
        tokenised.with_format("torch"),
        "set/train.parquet",
        "hf:./set",
    ):
        read = read_as("classify", source, classes=["Dog", "Cat"])
        assert read.size == 2 and read.batch([0, 1]).targets.tolist() == [1, 0]
        assert "idx" in read.info.unused_columns and "idx" not in read.get(0).inputs
    assert read_as("classify", data, classes=["dogs", "cats"]).get(0).targets == 1
    assert "cat as x" in str(read_as("classify", data, classes="xy").notes)
    with pytest.raises(hg.HeadgaugeError, match="The label 'cat'"):
        read_as("classify", data, classes=["dog", "eel"])
    for split, rows in (
        ("train[:2]", TEXTS[:2]),
        ("train[1:]", TEXTS[1:]),
        ("train[-1:]", TEXTS[2:]),
    ):
        assert (
            read_as("embed", f"hf:./set@{split}").fingerprint == read_as("embed", rows).fingerprint
        )


def test_tagged_words_from_any_source(read_as, datasets):
    row = {"tokens": ["Ana", "left", "#"], "tags": ["B-PER", "O", "O"]}
    expected = read_as("tag", [row], classes=TAGS).fingerprint
    numbered = datasets.Dataset.from_list([row | {"tags": [1, 0, 0]}])
    names = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "B-LOC"]))
    numbered.cast_column("tags", names).to_parquet("a.parquet")
    pd.DataFrame([{key: np.array(cell) for key, cell in row.items()}]).to_csv("a.csv")
    Path("a.txt").write_text("-DOCSTART- -X- O\n\nAna NNP B-PER\nleft VBD O\n# # O\n\n")
    words = enumerate(zip(*row.values(), strict=True), 1)
    lines = [f"{i}\t{word}\t_\t{tag}" + "\t_" * 6 for i, (word, tag) in words]
    Path("a.conllu").write_text("\n".join(["# text = Ana left #", "1-2" + "\t_" * 9, *lines]))
    for source in (
        row,
        numbered.cast_column("tags", names),
        "a.parquet",
        "a.csv",
        "a.txt",
        "a.conllu",
    ):
        assert read_as("tag", source, classes=TAGS).fingerprint == expected


def test_json_in_its_usual_layouts(read_as):
    frame = pd.DataFrame({"text": TEXTS, "label": [1, 0, 1]})
    rows = frame.to_dict("records")
    expected = read_as("classify", rows, classes=2).fingerprint
    layouts = [frame.to_json(orient=o) for o in ("records", "columns", "index", "split", "table")]
    layouts += [frame.to_json(orient="records", lines=True), json.dumps(frame.to_dict("list"))]
    for layout in (*layouts, json.dumps({"train": rows[:1], "test": rows}, indent=2)):
        assert read_as("classify", "a.json", layout, classes=2).fingerprint == expected


def test_nested_questions(read_as):
    question = {"question": "who?", "answers": [{"text": "cat", "answer_start": 8}]}
    nested = {
        "version": "1",
        "data": [{"paragraphs": [{"context": "cat the cat", "qas": [question]}]}],
    }
    shown = read_as("span", "a.json", json.dumps(nested)).info.first_example
    assert shown.endswith("cat the ⟦cat⟧ [SEP]")


def test_a_whole_number_in_a_frame_with_gaps_stays_whole(read_as):
    frame = pd.DataFrame({"prompt": ["the year", "the cat"], "answer": [53, None]})
    assert read_as("causal", frame).info.first_example.endswith("⟦ 53⟧")


@pytest.mark.parametrize(
    ("dtype", "magic"), [("<u2", None), ("<u4", None), ("<u2", 20240520), ("<u4", 20240801)]
)
def test_raw_token_files(read_as, dtype, magic):
    tokens = np.arange(3, 83).astype(dtype)
    header = np.array([magic, 1, 80, *[0] * 253], "<i4").tobytes() if magic else b""
    data = read_as("causal", "train.bin", header + tokens.tobytes(), seq_len=5)
    assert data.batch(range(8)).inputs["input_ids"].tolist() == tokens.reshape(16, 5)[::2].tolist()


def test_floats_are_no_token_ids(read_as):
    ids = torch.tensor([[5, 6, 7]])
    for data in ([ids + 0.5], {"input_ids": ids + 0.5}, {"input_ids": ids, "labels": ids + 0.5}):
        with pytest.raises(hg.HeadgaugeError, match="integers"):
            read_as("causal", data)


def test_broken_characters_deep_nesting_and_huge_cells(read_as, merges, monkeypatch):
    data = read_as("causal", "a.jsonl", '{"text": "the \\ud83d cat"}')
    assert data.fingerprint == read_as("causal", ["the \ufffd cat"]).fingerprint
    assert "mended" in data.notes[0]
    with pytest.raises(hg.HeadgaugeError, match=r"Line 1 of a\.jsonl is nested too deeply"):
        read_as("causal", "a.jsonl", '{"text": "a", "b": ' + "[" * 10**5 + "]" * 10**5 + "}")
    lengths = []

    def counting(text, *rest, **settings):
        lengths.append(len(text))
        return merges(text, *rest, **settings)

    counting.decode = merges.decode
    huge = read_as("causal", ["the cat " * 500_000], model={"tokenizer": counting})
    assert huge.fingerprint == read_as("causal", ["the cat " * 99]).fingerprint
    assert max(lengths) <= 131_072


def test_a_path_is_checked_without_a_model():
    Path("a.docx").write_text("x")
    Path("a.csv").write_text("x")
    for fine in (None, "hf:name", ["a.docx"], "a.csv", Path()):
        check_exists(fine)
    for path, message in (("b.csv", "no file or folder"), ("a.docx", "not a kind of file")):
        with pytest.raises(hg.HeadgaugeError, match=message):
            check_exists(path)


@pytest.mark.parametrize(
    ("dtype", "step"), [(np.float32, 1 / 255), (np.uint16, 16), (np.uint16, 257), (np.int32, 257)]
)
def test_deep_pictures_are_scaled_together(read_as, dtype, step):
    bright = np.arange(256).reshape(16, 16)
    Path("scans").mkdir()
    for name, values in (("a", bright), ("b", bright // 32)):
        Image.fromarray((values * step).astype(dtype)).save(f"scans/{name}.tif")
    data = read_as("embed", "scans", model=PICTURES)
    pixels = data.batch([0, 1]).inputs["pixel_values"][:, 0]
    assert pixels.tolist() == [bright.tolist(), (bright // 32).tolist()]
    assert data.info.first_example == "pixel_values of shape [3, 16, 16]"
    Image.fromarray((bright * 2**20).astype(np.int32)).save("scans/c.tif")
    with pytest.raises(hg.HeadgaugeError, match=r"c\.tif .* which is white cannot be told"):
        read_as("embed", "scans", model=PICTURES)


def test_pictures_in_parquet_by_path_or_bytes(read_as):
    picture, stored = Image.new("RGB", (4, 4), "red"), io.BytesIO()
    Path("set").mkdir()
    picture.save("set/a.png")
    picture.save(stored, "png")
    cells = [{"bytes": None, "path": "a.png"}, {"bytes": stored.getvalue(), "path": "gone.png"}]
    pd.DataFrame({"image": cells}).to_parquet("set/a.parquet")
    expected = read_as("embed", [picture] * 2, model=PICTURES).fingerprint
    assert read_as("embed", "set/a.parquet", model=PICTURES).fingerprint == expected


@pytest.mark.parametrize(
    ("dtype", "silence", "full_scale"),
    [(np.uint8, 128, 128), (np.int16, 0, 2**15), (np.float32, 0, 1)],
)
def test_a_recording_reaches_the_processor_as_one_channel_from_minus_one_to_one(
    read_as, dtype, silence, full_scale
):
    class Unchanged:
        sampling_rate = 8000
        model_input_names = ("input_values",)

        def __call__(self, samples, **_settings):
            return {"input_values": torch.tensor(samples)[None]}

    stereo = np.array([[-1, -0.5], [0, 0], [0.25, 0.75]])
    Path("speech").mkdir()
    wavfile.write("speech/a.wav", 8000, (stereo * full_scale + silence).astype(dtype))
    data = read_as("embed", "speech", model={"modalities": ("audio",), "processor": Unchanged()})
    assert data.get(0).inputs["input_values"].tolist() == [-0.75, 0, 0.5]


@pytest.mark.parametrize(
    ("content", "sentences"),
    [
        ("the O\n#cat B-PER\nsat O\n\nwho O\n", [["the", "#cat", "sat"], ["who"]]),
        ("1\tthe\tO\n2\tcat\tO\n\n1\twho\tB-PER\n", [["the", "cat"], ["who"]]),
        ("the N O\ncat N O\n\n1 C O\n0 C O\n", [["the", "cat"], ["1", "0"]]),
    ],
)
def test_a_conll_file_has_one_layout(read_as, pieces, content, sentences):
    data = read_as("tag", "a.conll", content, classes=["O", "B-PER"])
    for i, words in enumerate(sentences):
        expected = pieces(words, is_split_into_words=True).input_ids
        assert data.get(i).inputs["input_ids"].tolist() == expected
    assert data.n_scored["main"] == sum(map(len, sentences))


def test_a_cell_may_be_longer_than_pythons_own_limit(read_as):
    rows = [{"text": "the cat " * 20_000, "label": 1}, {"text": "bad", "label": 0}]
    data = read_as("classify", "a.csv", pd.DataFrame(rows).to_csv(index=False), classes=2)
    assert data.fingerprint == read_as("classify", rows, classes=2).fingerprint


@pytest.mark.parametrize(("first", "is_noted"), [("I-PER", True), ("B-PER", False)])
def test_tags_of_the_older_scheme_are_pointed_out(read_as, first, is_noted):
    content = f"the {first}\ncat I-PER\nsat O\n"
    data = read_as("tag", "a.conll", content, classes=["O", "B-PER", "I-PER"])
    assert any("IOB1" in note for note in data.notes) == is_noted


def test_other_names_for_triplets_and_token_ids(read_as):
    short, long = (
        read_as("binary", [{"query": "who", good: ["cat"], bad: ["the", "sat"]}], classes=1)
        for good, bad in (("pos", "neg"), ("positive", "negative"))
    )
    assert short.size == 3 and short.fingerprint == long.fingerprint
    example = read_as("causal", "a.csv", "prompt,correct_idx,incorrect_idx\nthe cat,70,80\n").get(0)
    assert (example.targets[-1], example.distractors[-1]) == (70, 80)


@pytest.mark.parametrize(("prompt", "answer"), [("the cat", ", sat"), ("f(", "x"), ("是", "北京")])
def test_no_space_is_added_where_writing_has_none(read_as, merges, prompt, answer):
    example = read_as("causal", [{"prompt": prompt, "answer": answer}], bos=False).get(0)
    ids = [*example.inputs["input_ids"].tolist(), example.targets[-1].item()]
    assert merges.decode(ids) == prompt + answer


def test_reading_leaves_no_limit_on_the_callers_tokenizer(read_as, pieces):
    read_as("classify", [{"text": "the cat " * 9, "label": 0}], classes=2, seq_len=6)
    assert pieces.backend_tokenizer.truncation is None
