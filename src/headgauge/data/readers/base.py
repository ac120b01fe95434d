"""Defines how data is read for a model of which nothing is known. Other readers build on it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from headgauge.batch import Example, InputSpec
from headgauge.data.examples.media import media_examples
from headgauge.data.examples.ready import ReadyInputs
from headgauge.data.examples.templates import cannot_chat
from headgauge.data.examples.texts import text_example
from headgauge.data.examples.tokenising import Tokenised, tokenise_table
from headgauge.data.modality import require_text
from headgauge.data.options import DataOptions, column_option
from headgauge.data.sources.records import ColumnHints, RawRecord, RawTable, plain_name
from headgauge.data.tables import names
from headgauge.data.tables.cells import as_number
from headgauge.data.tables.columns import Columns, missing_column
from headgauge.data.tables.flattening import Cells, unnest_questions
from headgauge.data.tables.labels import ready_targets
from headgauge.data.tables.rows import Row, media_row, text_row
from headgauge.data.tables.typed import Schema
from headgauge.errors import HeadgaugeError, short_list


class TaskReader:
    """Reads texts, pairs, pictures and ready inputs, and gives labels no meaning of its own.

    `flatten`, `match_columns` and `choose_schema` are what `read_table` calls. A subclass changes
    the attributes, and the methods that those three are made of.
    """

    fixed_roles = names.FIXED_ROLES  # The columns that play a role by their name alone.
    text_pairs = names.PAIRS  # The known names of two texts that belong together.
    word_columns: tuple[str, ...] = ()  # The columns in which a list of words is one text.
    subfolders_are_classes = False  # In a folder of pictures or recordings.
    completes_named_text = False  # Whether a text that the user names gets its known other half.

    def __init__(self, spec: InputSpec, options: DataOptions) -> None:
        self.spec = spec
        self.options = options
        # The column that the user has chosen for each role, without the roles that are left out.
        self.named = {role: name for role, name in options.named.items() if name}

    @property
    def hints(self) -> ColumnHints:
        """Returns the names by which a source finds its header and its cells."""
        known = names.IN_HEADERS | {plain_name(name) for name in self.named.values()}
        return ColumnHints(known=known, words=set(self.word_columns))

    # Records.

    def flatten(self, records: Iterable[RawRecord]) -> Iterator[RawRecord]:
        """Yields one flat record for each example."""
        for record in records:
            for inner in unnest_questions(record):
                for cells in self.reshape(inner.cells):
                    yield RawRecord(inner.where, cells)

    def reshape(self, cells: Cells) -> Sequence[Cells]:
        """Returns the flat rows in one record of a data set that is known for this task."""
        return [cells]

    # Columns.

    def match_columns(self, record: RawRecord, table: RawTable) -> Columns:
        """Finds the column of `record` for each role: the user's choice, or else a known name."""
        columns = Columns(record, table, self.options.named)
        for role, aliases in self.fixed_roles.items():
            columns.take(**{role: aliases})
        self.take_columns(columns)
        if table.media_folder:
            if not columns.has("file_name"):
                metadata = f"The metadata of {table.source}"
                raise missing_column(metadata, "file_name", record.cells, "add one")
            columns.by_role[_medium(table)] = columns.by_role["file_name"]
        return columns

    def take_columns(self, columns: Columns) -> None:
        """Fills the roles that this task has beside the fixed ones."""
        self.take_texts(columns)

    def take_texts(self, columns: Columns) -> None:
        """Fills the roles text and text_pair, or else text alone."""
        second_names: tuple[str, ...] = names.SECOND_TEXT
        if self.target_is_text(columns):
            second_names += ("target",)
        columns.take(text=names.ANY_TEXT, text_pair=second_names)
        first_name = columns.plain_name_of("text")
        for pair in self.text_pairs:
            if not first_name or (self.completes_named_text and first_name in pair["text"]):
                columns.take(**pair)
        columns.take(text=names.ANY_TEXT)

    def target_is_text(self, columns: Columns) -> bool:
        """Tells whether a column named target holds a second text, and not a class."""
        column = columns.find("target")
        return column is not None and as_number(columns.cells[column]) is None

    # Schemas.

    def choose_schema(self, columns: Columns) -> Schema:
        """Chooses how to read a table with these columns, or refuses it."""
        for role, name in self.named.items():
            if not columns.has(role):
                raise columns.missing(repr(name), f"name one with {column_option(role)}")
        table = columns.table
        if table.media_folder or (columns.has("image") and "image" in self.spec.modalities):
            schema = self.media_schema(columns)
        else:
            require_text(table.source, self.spec)
            schema = self.text_schema(columns)
        return replace(schema, notes=(*schema.notes, *self._idle_column_notes(schema, table)))

    def media_schema(self, columns: Columns) -> Schema:
        """Returns the schema of a table of pictures or recordings."""
        needed = [_medium(columns.table)]
        if columns.has("text") and (self.spec.task.has_decoder or "text" in self.spec.modalities):
            needed.append("text")
        return Schema(needed=tuple(needed), read_row=media_row, build_examples=media_examples)

    def text_schema(self, columns: Columns) -> Schema:
        """Returns the schema of a table that holds text."""
        self.require_text_column(columns)
        return Schema(
            needed=("text",),
            optional=("text_pair",),
            read_row=text_row,
            build_examples=partial(tokenise_table, self.tokenise_text),
            unread_text_advice=self.unread_text_advice,
        )

    def holds_chats(self, columns: Columns) -> bool:
        return columns.has("messages") and "text" not in self.named

    def require_text_column(self, columns: Columns) -> None:
        """Refuses a table that is not one of plain texts."""
        if self.holds_chats(columns):
            raise cannot_chat()
        if columns.has("text"):
            return
        if columns.has("prompt", "answer"):
            raise HeadgaugeError(
                f"Prompts and answers need a language model ({columns.table.source})."
            )
        raise columns.missing("of text", self.naming_advice())

    def _idle_column_notes(self, schema: Schema, table: RawTable) -> list[str]:
        """Notes a named text or label that is not read, and refuses any other such column."""
        notes = []
        for role, name in self.named.items():
            if role in schema.roles:
                continue
            if role not in ("label", "text"):
                raise HeadgaugeError(
                    f"The column {name!r} cannot play {role}: for this model {table.source} is "
                    f"read by the roles {short_list(schema.roles)}."
                )
            notes.append(f"The column {name!r} is not used: this model takes no {role}.")
        return notes

    def naming_advice(self) -> str:
        """Returns every way to name columns that suits the model, as the end of an error."""
        return (
            f"name one with {column_option('text')} and, if the model judges pairs, the second "
            f"with {column_option('text_pair')}"
        )

    def unread_text_advice(self, unread: Sequence[str]) -> str:
        """Returns the end of the note on columns of text that the model does not see."""
        if "sentence_bad" in unread:
            return "the good sentences are scored alone, and not compared with it"
        return self.second_text_advice()

    def second_text_advice(self) -> str:
        return f"if that is the second of a pair, name it with {column_option('text_pair')}"

    # Examples.

    def tokenise_text(self, row: Row, spec: InputSpec, options: DataOptions) -> Tokenised:
        """Turns a row with a text or a pair of texts into an example."""
        return text_example(row, spec, options)

    def takes_ready_label(self, cell: Any) -> bool:
        """Tells whether the model has a use for this label of ready inputs."""
        return True

    def with_ready_labels(self, schema: Schema) -> Schema:
        """Returns the schema of a tokenised table, with a way to read its labels."""
        return replace(schema, optional=(*schema.optional, "label"), read_labels=ready_targets)

    def ready_example(self, ready: ReadyInputs) -> Example:
        """Turns ready inputs into an example. Their labels are in the model's terms already."""
        return Example(inputs=ready.inputs, targets=ready.labels)


def _medium(table: RawTable) -> str:
    return "recording" if table.is_audio else "image"
