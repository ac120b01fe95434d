"""Records what the intact model answers to each row of a table of prompts."""

from functools import partial

from headgauge.batch import MAIN, NO_TOKEN, Batch
from headgauge.data.showing import spelled, text_of
from headgauge.engine.engine import Engine
from headgauge.results.ablation import PromptRow


def prompt_rows(engine: Engine) -> tuple[PromptRow, ...] | None:
    """Returns a row for each prompt, in the data's order, or None for other kinds of data."""
    if not engine.data.answers or not engine.data.spec.task.predicts_tokens:
        return None
    rows: dict[int, PromptRow] = {}
    with engine.model.evaluating():
        for rows_of_batch in engine.passes.map(partial(_rows_by_id, engine)):
            rows |= rows_of_batch
    return tuple(rows[i] for i in sorted(rows))


def _rows_by_id(engine: Engine, batch: Batch) -> dict[int, PromptRow]:
    """Reads the prediction for the first token of each answer. Of several, the likeliest counts."""
    spec = engine.data.spec
    # The output has a row for each scored position only.
    output_rows = batch.scored.flatten().cumsum(0).view_as(batch.scored) - 1
    run = engine.runner.on(batch)
    rows = {}
    for batch_row, example_id in enumerate(batch.ids):
        example = engine.data.get(example_id)
        if example.targets is None or not example.masks[MAIN].any():
            continue  # Its answer was cut off.
        position = int(example.masks[MAIN].nonzero()[0])
        output_row = int(output_rows[batch_row, position])
        logits = run.intact.dense(slice(output_row, output_row + 1))[0].cpu()
        answers = run.scorer.answers[output_row].cpu()
        answers = answers[answers != NO_TOKEN]
        answer = int(answers[logits[answers].argmax()])
        prompt_ids = example.inputs["input_ids"]
        if spec.task.causal:
            prompt_ids = prompt_ids[: position + 1]
        rows[example_id] = PromptRow(
            prompt=text_of(prompt_ids.tolist(), spec, plain=spec.task.causal),
            answer=spelled(spec.tokenizer, [answer])[0],
            top_token=spelled(spec.tokenizer, [logits.argmax()])[0],
            answer_rank=int((logits > logits[answer]).sum()) + 1,
            answer_probability=float(logits.softmax(0)[answer]),
        )
    return rows
