"""The column names of well-known data sets, as `plain_name` spells them, the preferred first."""

# Roles that a column of their own name always plays.
OWN = {
    "prompt": ("prompt",),
    "answer": ("answer",),
    "distractor": ("distractor",),
    "counterfactual": ("counterfactual",),
    "messages": ("messages",),
    "system": ("system",),
    "tools": ("tools",),
    "file_name": ("filename", "file"),
    "image": ("image", "img"),
}
TEXT = ("text", "sentence", "sentence1", "premise")
# These yield to any better reading, since "source" often says only where a row came from.
LAST_RESORT = ("source", "transcription", "transcript", "sentencegood", "commenttext")
SECOND: tuple[str, ...] = ("textpair", "sentence2", "hypothesis")
LABEL = ("label", "labels", "class", "goldlabel")
PAIR_LABEL = ("isduplicate", "quality", "isselected")
SCORE = ("score", "relevance", "relevant", "similarity", "relatednessscore")
WORDS = ("tokens", "words")
TAGS = (
    *("nertags", "tags", "labels", "label", "ner", "nerlabels"),
    *("postags", "upos", "pos", "xpos", "chunktags"),
)
QUESTION = ("question", "query")
CONTEXT = ("context", "passage", "paragraph", "document", "textpair", "text")
MESSAGES = ("conversations", "conversation")
ANSWER = ("answer", "completion", "response", "output")

PROMPTED = (
    {
        "prompt": ("oneprefixprefix",),
        "answer": ("oneprefixwordgood",),
        "distractor": ("oneprefixwordbad",),
    },
    {"prompt": ("instruction", "question"), "answer": ANSWER},
    {"prompt": ("input",), "answer": ("output",)},
)
PAIRS = (
    (QUESTION, ("sentence", *CONTEXT, "doc", "passagetext", "positive")),
    (("question1",), ("question2",)),
    (("#1string",), ("#2string",)),
    (("sentencea",), ("sentenceb",)),
    (("sent1",), ("sent2",)),
    (("texta",), ("textb",)),
    (("text1",), ("text2",)),
    (("claim",), ("evidence",)),
    (("anchor",), ("positive", "passage")),
    ((*QUESTION, "prompt"), ("answer", "response", "completion")),
)
SOURCE_AND_TARGET = (
    (("document", "article", "dialogue", "text"), ("summary", "highlights")),
    (("src",), ("tgt", "trg")),
    (("inputtext", "sourcetext"), ("targettext",)),
)

ALL = {
    *(
        *TEXT,
        *LAST_RESORT,
        *SECOND,
        *LABEL,
        *PAIR_LABEL,
        *WORDS,
        *TAGS,
        *MESSAGES,
        "target",
        "answers",
    ),
    *(name for roles in (OWN, *PROMPTED) for aliases in roles.values() for name in aliases),
    *(name for pair in (*PAIRS, *SOURCE_AND_TARGET) for aliases in pair for name in aliases),
}
