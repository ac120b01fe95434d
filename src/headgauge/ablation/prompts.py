"""What the intact model answers to each row of a table of prompts."""

from headgauge.batch import MAIN, Batch
from headgauge.data.showing import spelled, text_of
from headgauge.engine.engine import Engine
from headgauge.results.ablation import PromptRow


def prompt_rows(engine: Engine) -> tuple[PromptRow, ...] | None:
    """None for other kinds of data."""
    data, tokenizer = engine.data, engine.data.spec.tokenizer
    if not data.answers or not data.spec.task.predicts_tokens:
        return None

    def work(batch: Batch) -> dict[int, PromptRow]:
        rows, before = {}, batch.scored.flatten().cumsum(0).view_as(batch.scored) - 1
        run = engine.runner.on(batch)
        for row, example in enumerate(map(data.get, batch.ids)):
            if example.targets is None or not example.masks[MAIN].any():
                continue  # Its answer was cut off.
            position = int(example.masks[MAIN].nonzero()[0])
            at, answer = int(before[row, position]), int(example.targets[position])
            logits = run.intact.dense(slice(at, at + 1))[0].cpu()
            given = example.inputs["input_ids"]
            given = given[: position + 1] if data.spec.task.causal else given
            rows[batch.ids[row]] = PromptRow(
                prompt=text_of(given.tolist(), data.spec, plain=data.spec.task.causal),
                answer=spelled(tokenizer, [answer])[0],
                top_token=spelled(tokenizer, [logits.argmax()])[0],
                answer_rank=int((logits > logits[answer]).sum()) + 1,
                answer_probability=float(logits.softmax(0)[answer]),
            )
        return rows

    with engine.model.evaluating():
        found = {i: row for part in engine.passes.map(work) for i, row in part.items()}
    return tuple(found[i] for i in sorted(found))
