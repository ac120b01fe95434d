"""Which column plays which role, and which kind of example a table holds for a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from headgauge.batch import InputSpec
from headgauge.data.dataset import DataOptions, column_option
from headgauge.data.modality import require_text
from headgauge.data.sources.objects import Table
from headgauge.data.sources.table_files import Record, plain_name
from headgauge.data.tables import names
from headgauge.data.tables.cells import is_prose, listed, number
from headgauge.errors import HeadgaugeError, some
from headgauge.spelling import option
from headgauge.tasks import Targets

Kind = Literal["text", "pair", "prompt", "instruction", "chat", "media", "words", "span"]


@dataclass(frozen=True)
class Schema:
    """What is read from a table. A row that lacks a `needed` role is skipped."""

    kind: Kind
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def known_names(options: DataOptions) -> set[str]:
    """The plain names by which a header is recognised."""
    return names.ALL | {plain_name(name) for name in options.named.values() if name}


class _Roles:
    """Gives each column at most one role. A role that is filled, or left out, stays so."""

    def __init__(self, record: Record, source: str, named: Mapping[str, str]) -> None:
        self.cells, self.source = record.cells, source
        self.columns: dict[str, str] = {}
        self.settled = set(named)
        for role, name in named.items():
            if name and (found := name if name in self.cells else self.find(plain_name(name))):
                self.columns[role] = found

    def find(self, *aliases: str) -> str | None:
        for alias in aliases:
            matches = [name for name in self.cells if plain_name(name) == alias]
            if len(matches) > 1:
                raise HeadgaugeError(
                    f"{self.source} has two columns named {matches[0]!r}; rename one."
                )
            if matches and matches[0] not in self.columns.values():
                return matches[0]
        return None

    def take(self, **wanted: Sequence[str]) -> None:
        """Fill all of these roles that are open, or none."""
        found = {role: self.find(*wanted[role]) for role in wanted if role not in self.settled}
        if all(found.values()):
            self.columns |= {role: name for role, name in found.items() if name}
            self.settled |= found.keys()


def match_columns(
    record: Record, table: Table, spec: InputSpec, options: DataOptions
) -> dict[str, str]:
    """The column of `record` for each role that has one: the user's choice, or a known name."""
    roles = _Roles(record, table.source, options.named)
    labelled = spec.task.takes_labels
    for role, aliases in names.OWN.items():
        if not (labelled and role in ("prompt", "answer")):  # To a judge of answers, a pair.
            roles.take(**{role: aliases})
    if spec.task.targets is Targets.SPAN:
        roles.take(text=names.QUESTION, text_pair=names.CONTEXT)
        roles.take(answer=("answers", "answertext"))
        roles.take(answer_start=("answerstart",))
        roles.take(impossible=("isimpossible",))
    elif spec.task.targets is Targets.TAGS:
        roles.take(text=names.WORDS)
        tags = [name for name in map(roles.find, names.TAGS) if name]
        tags.sort(key=lambda name: not _holds_classes_of(spec, name, record, table))
        roles.take(label=[plain_name(name) for name in tags])
    elif spec.task.predicts_tokens:
        _take_prompts(roles, options)
    if labelled:
        roles.take(label=names.LABEL)
        target = roles.find("target")
        if target and not roles.find("source") and not is_prose(record.cells[target]):
            roles.take(label=("target",))
    _take_texts(roles, spec)
    if labelled and "text_pair" in roles.columns:
        roles.take(label=names.PAIR_LABEL + names.SCORE * (spec.task.targets is not Targets.CLASS))
    if _embeds_apart(roles.columns, spec, options):
        roles.take(label=names.SCORE + names.LABEL + names.PAIR_LABEL)
    columns = roles.columns
    if table.folder:
        if "file_name" not in columns:
            header = list(record.cells)
            raise _no_column(f"The metadata of {table.source}", "file_name", header, "add one")
        columns["recording" if table.audio else "image"] = columns["file_name"]
    return columns


def _embeds_apart(columns: Mapping[str, str], spec: InputSpec, options: DataOptions) -> bool:
    return options.pairs_apart and spec.task.targets is Targets.NONE and "text_pair" in columns


def _take_prompts(roles: _Roles, options: DataOptions) -> None:
    """A column of text comes first, since trainers put the whole formatted example there."""
    has_text = "text" in roles.columns or roles.find(*names.TEXT)
    if not has_text or options.named.keys() & {"prompt", "answer"}:
        roles.take(messages=names.MESSAGES)
        for together in names.PROMPTED:
            roles.take(**together)
    if plain_name(roles.columns.get("prompt", "")) == "instruction":
        roles.take(context=("input", "context"))


def _take_texts(roles: _Roles, spec: InputSpec) -> None:
    first, second = (*names.TEXT, *names.LAST_RESORT), names.SECOND
    if spec.task.targets is not Targets.TAGS:
        target = roles.find("target")
        is_text = target and number(roles.cells[target]) is None  # Else it is a class.
        if is_text or spec.task.has_decoder or (spec.task.predicts_tokens and roles.find("source")):
            second += ("target",)
        roles.take(text=first, text_pair=second)
        chosen = plain_name(roles.columns.get("text", ""))
        for a, b in names.SOURCE_AND_TARGET if spec.task.has_decoder else names.PAIRS:
            # Only a model that judges pairs needs the other half of a text that the user chose.
            if not chosen or (chosen in a and spec.task.takes_labels):
                roles.take(text=a, text_pair=b)
    roles.take(text=first)


def _holds_classes_of(spec: InputSpec, column: str, record: Record, table: Table) -> bool:
    """Tells entity tags from parts of speech, in a table that has both."""
    declared = table.class_names.get(column)
    if not spec.class_names:
        return len(declared or ()) == spec.n_classes
    tags = declared or listed(record.cells[column]) or [None]
    return all(tag in spec.class_names for tag in tags)


def choose_schema(
    record: Record, columns: Mapping[str, str], table: Table, spec: InputSpec, options: DataOptions
) -> Schema:
    named = {role: name for role, name in options.named.items() if name}
    for role in named.keys() - columns.keys():
        advice = f"name one with {column_option(role)}"
        raise _no_column(table.source, repr(named[role]), list(record.cells), advice)
    schema = _schema(list(record.cells), columns, table, spec, options)
    idle = [role for role in named if role not in (*schema.needed, *schema.optional)]
    if wrong := [role for role in idle if role not in ("label", "text")]:
        raise HeadgaugeError(
            f"The column {named[wrong[0]]!r} cannot play {wrong[0]}: for this model {table.source} "
            f"is read by the roles {some((*schema.needed, *schema.optional))}."
        )
    unused = [f"The column {named[r]!r} is not used: this model takes no {r}." for r in idle]
    return Schema(schema.kind, schema.needed, schema.optional, (*schema.notes, *unused))


def _schema(
    header: Sequence[str],
    columns: Mapping[str, str],
    table: Table,
    spec: InputSpec,
    options: DataOptions,
) -> Schema:
    named = {role: name for role, name in options.named.items() if name}
    label = ("label",) if spec.task.takes_labels and "label" in columns else ()
    notes = []
    if spec.task.takes_labels and not label and len(header) > len({*columns.values()}):
        notes.append(f"No column is named label; {column_option('label')} names another.")

    if table.folder or ("image" in columns and "image" in spec.modalities):
        with_text = spec.task.has_decoder or ("text" in columns and "text" in spec.modalities)
        if with_text and "text" not in columns:
            raise HeadgaugeError(
                f"{table.source} needs a metadata.csv with the columns file_name and text."
            )
        medium = "recording" if table.audio else "image"
        return Schema("media", (medium, *label, *["text"] * with_text), (), tuple(notes))

    require_text(table.source, spec)
    if spec.task.targets is Targets.SPAN and {"text", "text_pair"} <= columns.keys():
        answer = ("answer",) if "answer" in columns else ()
        return Schema("span", ("text", "text_pair"), (*answer, "answer_start", "impossible"))
    chosen = named.keys() - {"label"}
    prompted = {"prompt", "answer"} <= columns.keys()
    if prompted and not chosen & {"text", "messages"} and (spec.task.predicts_tokens or chosen):
        rivals = ("distractor", "counterfactual")
        if plain_name(columns["prompt"]) == "instruction" and not columns.keys() & rivals:
            return Schema("instruction", ("prompt", "answer"), ("context", "system"))
        return Schema("prompt", ("prompt", "answer"), rivals)
    if "text" not in named and "messages" in columns:
        return Schema("chat", ("messages",), ("system", "tools"))
    if spec.task.targets is Targets.SPAN and columns.keys() & {"answer", "text_pair"}:
        raise _no_column(table.source, "of questions, or none of contexts", header, _advice(spec))
    if "text" not in columns:
        if prompted:
            raise HeadgaugeError(f"Prompts and answers need a language model ({table.source}).")
        raise _no_column(table.source, "of text", header, _advice(spec))
    if spec.task.targets is Targets.TAGS:
        return Schema("words", ("text", *label), (), tuple(notes))
    if spec.task.has_decoder and "text_pair" in columns:
        return Schema("text", ("text", "text_pair"))
    if _embeds_apart(columns, spec, options):
        return Schema("pair", ("text",), ("text_pair", "label"), ("Each text is embedded alone.",))
    if spec.task.targets is Targets.NONE and "text_pair" in columns:
        notes.append(
            "Each pair is embedded as one input; to embed the first text alone, give text_pair an "
            f"empty name in {option('columns')}."
        )
    return Schema("text", ("text", *label), ("text_pair",), tuple(notes))


def _advice(spec: InputSpec) -> str:
    """Every way to name columns that suits the model, since one text alone is often not all."""
    text, pair = column_option("text"), column_option("text_pair")
    prompt = f"{column_option('prompt')} and {column_option('answer')}"
    if spec.task.targets is Targets.SPAN:
        return (
            f"name the question with {text}, the context with {pair} and the answer with "
            f"{column_option('answer')}"
        )
    if spec.task.targets is Targets.TAGS:
        return f"name the words with {text} and their tags with {column_option('label')}"
    if spec.task.has_decoder:
        return f"name the source with {text} and the target with {pair}"
    if spec.task.predicts_tokens:
        return (
            f"to score answers alone, name their columns with {prompt}, or a chat with "
            f"{column_option('messages')}; to score all of one column, use {option('text_column')}"
        )
    return f"name one with {text} and, if the model judges pairs, the second with {pair}"


def _no_column(source: str, wanted: str, header: Sequence[str], advice: str) -> HeadgaugeError:
    return HeadgaugeError(f"{source} has no column {wanted} (found: {some(header, 12)}); {advice}.")
