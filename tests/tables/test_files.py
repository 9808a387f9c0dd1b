"""Files through a real server. Most cases call what `opserve score` calls, which saves starting it."""

import csv
import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from opserve import BadRequest, Client, InvalidModel
from opserve.client.tables.files import score_file
from opserve.client.tables.readers import open_table
from support import churn
from support.servers import run_cli
from support.specs import node, port, spec

FRAME = churn.customers(40, seed=2)
CLEAN = FRAME.to_csv(index=False)
HEADER, ROW = "id,age,monthly charge,tenure,region,plan\n", "1,30,50.5,3,north,plus\n"
WRITE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": pd.DataFrame.to_parquet,
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
READ = {
    "csv": lambda path: pd.read_csv(path, dtype={"id": str}),
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
}


@pytest.fixture(scope="module")
def client(served):
    with Client(served.url) as connected:
        yield connected


@pytest.fixture
def score(client, tmp_path):
    def run(content, kind="csv", out="csv", keep=False, model="churn", **options):
        source, target = tmp_path / f"in.{kind}", tmp_path / f"out.{out}"
        if isinstance(content, pd.DataFrame):
            WRITE[kind](content, source)
        else:
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        score_file(
            client._scorer(model, None, None), open_table(source, **options), target, keep, lambda _: None
        )
        return target

    return run


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("out", WRITE)
@pytest.mark.parametrize("kind", WRITE)
def test_every_format_to_every_other(score, kind, out):
    scored, (labels, yes) = READ[out](score(FRAME, kind, out)), churn.bare_answers(FRAME)
    assert list(scored) == [*FRAME, "output_label", "output_probability_no", "output_probability_yes"]
    assert (scored["id"].tolist(), scored["output_label"].tolist()) == (FRAME["id"].tolist(), labels)
    assert_allclose(scored["output_probability_yes"], yes, atol=1e-6)


def test_the_command_keeps_the_inputs_text_over_many_blocks(served, tmp_path):
    frame = churn.customers(60_000, seed=3)
    (tmp_path / "in.csv").write_text(text := frame.to_csv(index=False, float_format="%.3f"))
    result = run_cli("score", "churn", "in.csv", "-o", "out.csv", "--url", served.url, cwd=tmp_path)
    assert result.stdout == "Wrote 60,000 rows to out.csv, scored by churn version 1.\n"
    lines = [line.rsplit(",", 3) for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert [line[0] for line in lines] == text.splitlines()
    assert [line[1] for line in lines[1:]] == churn.bare_answers(frame)[0]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL), {}),
        ("\n" + CLEAN.replace("\n007", "\n\n \n007") + ",,,,,\n,,,,,", {}),
    ],
)
def test_files_as_spreadsheets_save_them(score, content, options):
    assert score(content, **options).read_text() == score(CLEAN).read_text()


def test_numbers_as_people_write_them(score):
    expected = [row["output_probability_yes"] for row in rows_of(score(CLEAN))]
    comma = score(FRAME.to_csv(index=False, sep=";", decimal=","), decimal=",")
    assert [row["output_probability_yes"] for row in rows_of(comma)] == expected
    padded = score(FRAME.to_csv(index=False, float_format=" %.2f ").replace("0,, ", "0,N/A, "))
    assert [row["output_probability_yes"] for row in rows_of(padded)] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + '"a\nb"' + ROW[1:] + "\n" + ROW.replace("30", "x"), "Line 5 of .*, column 'age' holds 'x'"),
        (HEADER + "\n" + ROW + "\n1,2\n" + ROW, "Line 5 of .* 2 cells and the header 6"),
        (
            HEADER + ROW * 50_000 + ROW.replace("plus", "gold"),
            "Line 50002 of .*category.* Input 'plan' holds 'gold'",
        ),
        ((HEADER + ROW).replace(",", ";").replace(".", ","), "Line 2 .* --decimal"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        ("Customers,,,,,\n" + CLEAN, "no column 'age' among 'Customers'"),
        (HEADER.replace("id", "age") + ROW, "are both"),
        ("", "empty"),
        (HEADER + ROW + ROW.replace("plus", '"plus') + ROW * 2, "quote in line 3 is never closed"),
    ],
    ids=range(10),
)
def test_a_bad_file_leaves_the_earlier_output_alone(score, tmp_path, content, message):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(BadRequest, match=message):
        score(content)
    assert {file.name: file.stat().st_size for file in tmp_path.glob("*out*")} == {"out.csv": 7}


def test_bad_rows_can_be_kept(score):
    lines = [
        "1,2\n",
        ROW.replace("30", "x"),
        ROW,
        ROW.replace("plus", "gold"),
        ROW[:-1] + ",more\n",
        ROW,
        "9\n",
    ]
    rows = rows_of(score(HEADER + "\n".join(lines), keep=True))
    assert [bool(row["output_label"]) for row in rows] == [False, False, True, False, False, True, False]
    words = ["2 cells", "'age'", "", "category", "more", "", "1 cells"]
    assert all(
        word in row["error"] and bool(word) == bool(row["error"])
        for row, word in zip(rows, words, strict=True)
    )


def test_json_lines_tell_absent_from_null(score):
    [record] = churn.records(FRAME[:1])
    lines = [record | {"age": None, "on": "2024-01-02", "big": 2**70}, {"plan": "plus"}]
    out = score("\n".join([*map(json.dumps, lines), "{oops"]), "jsonl", "jsonl", keep=True)
    first, second, third = map(json.loads, out.read_text().splitlines())
    assert (first.items() >= lines[0].items(), first["error"]) == (True, None)
    assert ("'age' is absent" in second["error"], "{oops" in third["error"]) == (True, True)


def test_a_file_without_rows(score):
    assert score(HEADER).read_text() == HEADER[:-1] + ",output_label\n"


def test_a_models_text_cannot_become_a_formula(served, score):
    served.upload(
        "echo", spec(node("Identity", ["t"], "=y"), inputs=[port("t", "BYTES", ["N"])], outputs=["=y"])
    )
    texts = ["=1+1", " @a", "-1", "-1+A1", 'a,"b"', "a\r=b"]
    rows = rows_of(score(pd.DataFrame({"t": texts}), "parquet", model="echo"))
    assert [row["t"] for row in rows] == texts
    assert [row["'=y"] for row in rows] == ["'=1+1", "' @a", "-1", "'-1+A1", 'a,"b"', "a\r=b"]


@pytest.mark.parametrize("kind", WRITE)
def test_a_scored_table_serves_as_checks(client, score, kind):
    checks = score(FRAME, out=kind)
    report = client.upload("churn", churn.exported(), checks=checks, activate=False)["checks"]
    assert (report["passed"], report["rows"]) == (True, 40)
    changed = READ[kind](checks)
    changed.loc[7, "output_probability_yes"] += 0.1
    WRITE[kind](changed, checks)
    with pytest.raises(InvalidModel, match="output_probability_yes"):
        client.upload("churn", churn.exported(), checks=checks)
