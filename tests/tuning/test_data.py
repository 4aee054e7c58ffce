"""Reading data files for `opserve tune`, and holding rows out."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opserve.cli.tuning.data import Data, Example, key_of, read_data, split
from opserve.problems import CommandError

ROWS = [
    ('a "fine", café\nof a film; truly', "good"),
    *((f"text {n}", "good" if n % 2 else "bad") for n in range(11)),
]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([header, *rows])
    return file.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, contents, literal=(), **renamed):
    (path := tmp_path / "data").write_bytes(
        contents.encode() if type(contents) is str else contents
    )
    return read_data(path, renamed, literal)


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


RECORDS = [{"Text": text, "label": label} for text, label in ROWS]
SAVED = {
    "commas": delimited(),
    "semicolons": delimited(delimiter=";"),
    "tabs": delimited(delimiter="\t"),
    "all quoted": delimited(quoting=csv.QUOTE_ALL),
    "windows": "\ufeff" + delimited(lineterminator="\n").replace("\n", "\r\n"),
    "a title": "Reviews, 2024\n\n" + delimited(header=(" TEXT ", "Label")),
    "blank rows": delimited([*ROWS[:3], (), ("", " "), *ROWS[3:], ()]),
    "an index": delimited([(n, *row, "") for n, row in enumerate(ROWS)], ("", "text", "label", "")),
    "joined": delimited(ROWS[:5]) + delimited(ROWS[5:]),
    "joined with marks": f"\ufeff{delimited(ROWS[:5])}\ufeff{delimited(ROWS[5:])}",
    "letter case": delimited([*ROWS[:-1], (ROWS[-1][0], " BAD.")]),
    "json lines": "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_rows(tmp_path, form):
    kind, examples = read(tmp_path, SAVED[form])
    assert kind == "classifier"
    assert [(*each.texts, each.label) for each in examples] == ROWS


def test_tabs_with_no_quoting_keep_their_quotes(tmp_path):
    text = "text\tlabel\n" + "".join(f'"Film" {n}\t{n % 2}.0\n' for n in range(10))
    assert read(tmp_path, text).examples[1][1:] == (('"Film" 1',), (), "1")


def test_stray_quotes_in_tabs_do_not_join_lines(tmp_path):
    texts = ['"Well, so it begins', *(f"text {n}" for n in range(10)), 'a single on 12"']
    text = "text\tlabel\n" + "".join(f"{each}\t{n % 2}\n" for n, each in enumerate(texts))
    assert [each.texts[0] for each in read(tmp_path, text).examples] == texts


def test_columns_choose_the_task(tmp_path):
    records = [{"query": f"q{n}", "passage": "p", "label": n % 2 == 0, "x": "y"} for n in range(10)]
    assert read(tmp_path, lines(records)).kind == "reranker"
    assert read(tmp_path, lines(records), text="Query").kind == "classifier"
    assert read(tmp_path, lines(records), prompt="query", completion="x").examples[0].messages == (
        {"role": "user", "content": "q0"},
        {"role": "assistant", "content": "y"},
    )
    pairs = lines({"query": "q", "passage": "p", "x": ["m", "n"]} for _ in range(10))
    kind, examples = read(tmp_path, pairs, negative="x")
    assert (kind, examples[0].texts) == ("embedder", ("q", "p", "m", "n"))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (delimited([*ROWS, ("", "good")]), "line 15: text: expected a value"),
        (delimited() + "one, two,good\n", "line 15: expected 2 cells, got 3"),
        (delimited() + '"open,good\nmore,bad\n', "line 15: unexpected end of data"),
        (delimited().encode("cp1252"), "line 2: expected text in UTF-8"),
        (delimited(header=("review", "label")), "got ['review', 'label']; --column"),
        (delimited(ROWS[:4]), "at least 10 rows, got 4"),
        (delimited([(text, "x") for text, _ in ROWS]), "several labels"),
        (delimited([(*row, 2) for row in ROWS], ("query", "passage", "label")), "line 2: label"),
        (lines(RECORDS) + "\n{oops\n", "line 14: expected a JSON object"),
        (
            lines([{"messages": [{"role": "user", "content": "hi"}]}]),
            "line 1: messages: expected a",
        ),
        (lines([{"messages": [{"role": "gpt", "content": "hi"}]}]), "got 'gpt'"),
        (lines([{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}]), "no weight"),
        (parquet([*RECORDS, {"Text": "a", "label": None}]), "row 13: label: expected a value"),
        (parquet(RECORDS)[:-9], "a whole Parquet file"),
        ("", "expected the columns"),
    ],
    ids=range(15),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, contents, cause):
    with pytest.raises(CommandError) as error:
        read(tmp_path, contents)
    assert cause in str(error.value)


@pytest.mark.parametrize("mark", ["NA", " #N/A", "N/A", "null", "NaN", "<NA>", "\\N", "#REF!"])
def test_a_mark_of_a_missing_value_is_refused_unless_it_is_meant(tmp_path, mark):
    for column, row in {"label": ("one more", mark), "text": (mark, "good")}.items():
        with pytest.raises(CommandError, match=f"line 15: {column}: .* missing one.* --literal"):
            read(tmp_path, contents := delimited([*ROWS, row]))
        last = read(tmp_path, contents, [mark.strip()]).examples[-1]
        assert (*last.texts, last.label) == tuple(map(str.strip, row))
    rows = [(f"q{n}", f"p{n}", mark, mark) for n in range(12)]
    pairs = read(tmp_path, delimited(rows, ("query", "passage", "negative", "unused")))
    assert pairs.examples[0].texts == ("q0", "p0")


def test_none_is_a_label_unless_the_others_are_numbers(tmp_path):
    assert read(tmp_path, delimited([*ROWS, ("a", "None")])).examples[-1].label == "None"
    with pytest.raises(CommandError, match="line 12: label: expected a value, got 'None'"):
        read(tmp_path, delimited([*((n, n % 2) for n in range(10)), ("a", "None")]))


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=40), st.integers(0, 9))
def test_duplicates_do_not_straddle_the_split(repeats, seed):
    pairs = [(f"query {n}", f"passage {n // 2}") for n in range(100)]
    pairs += [
        (f" QUERY  {n}", "new") if new else (f"other {n}", f"Passage {n}") for n, new in repeats
    ]
    trained, held = split(Data("embedder", [Example("", pair) for pair in pairs]), seed)
    assert sorted(trained + held) == list(range(len(pairs)))
    assert 0.1 <= len(held) / len(pairs) <= 0.16
    sides = [{key_of(text) for row in rows for text in pairs[row]} for rows in (trained, held)]
    assert sides[0].isdisjoint(sides[1])


def test_a_system_column_and_numbered_negatives_are_used(tmp_path):
    rows = [("Be brief." * (n % 2), f"q{n}", f"a{n}") for n in range(12)]
    chats = read(tmp_path, delimited(rows, ("System", "prompt", "completion"))).examples
    assert [[m["content"] for m in each.messages] for each in chats[:2]] == [
        ["q0", "a0"],
        ["Be brief.", "q1", "a1"],
    ]
    rows = [(f"q{n}", f"p{n}", "x", "y" * (n % 2)) for n in range(12)]
    pairs = read(tmp_path, delimited(rows, ("query", "passage", "negative_1", "Negative 2")))
    assert [each.texts[2:] for each in pairs.examples[:2]] == [("x",), ("x", "y")]
