"""Tells a user what to pass when the data is not of a kind that the model takes."""

from headgauge.batch import InputSpec
from headgauge.errors import HeadgaugeError

_WHAT_TO_PASS = {
    "text": "a text file, a table or a .npy file of token ids",
    "image": "a folder of images",
    "audio": "a folder of WAV files, with their transcripts in a metadata.csv",
    "features": "a .npy file of inputs, one for each example",
}


def what_to_pass(spec: InputSpec) -> str:
    """Returns the words for the data that a model takes, to follow "pass" in a message."""
    return _WHAT_TO_PASS[spec.modalities[0]]


def require_text(source: object, spec: InputSpec) -> None:
    """Refuses the text in `source` if the model reads none."""
    if "text" not in spec.modalities:
        raise HeadgaugeError(
            f"{source} holds text data, and this model needs {what_to_pass(spec)}."
        )
