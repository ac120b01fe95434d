from dataclasses import replace

import pytest

import headgauge as hg


@pytest.fixture(scope="session")
def hostile():
    """Texts that must stay text."""
    return ("</script><img src=x onerror=alert(1)>", "[red]", "=1+1", r"$\nosuch$")


@pytest.fixture(scope="session")
def results(folders, hostile):
    markers = dict(zip(hostile, (3, 5, 6, 12), strict=True))
    audit = hg.audit(folders["gpt2"], markers=markers, draws=1)
    examples = tuple(replace(e, rows=(hostile[0], *e.rows[1:])) for e in audit.pattern_examples)
    data = replace(
        audit.run.data,
        first_example=f"{hostile[0]} ⟦<b>Paris⟧ and ⟦Rome⟧",
        columns={"text_pair": hostile[0]},
        unused_columns=("<i>idx",),
    )
    return replace(
        audit,
        run=replace(audit.run, model=" ".join(hostile) + "\x1b[2J", data=data, task_reason="<u>"),
        pattern_examples=examples,
    )
