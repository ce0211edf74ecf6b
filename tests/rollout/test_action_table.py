import csv
import io
import random
from pathlib import Path

import numpy as np
import pytest
from probes import write_recording
from support import player_notes, vector_spec

import unity_rl
from unity_rl import InputError
from unity_rl.rollout.action_table import read_action_table
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.rollout.exploration import Warmup
from unity_rl.settings.algorithms import WarmupSettings

EXPECTED = [[0.5, -1], [0.25, 0.001]]


def table(content, columns=(), spec=None):
    Path("my tâble.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_action_table("my tâble.csv").for_actions(spec or vector_spec(1, 2), columns)


@pytest.mark.parametrize(
    "content",
    [
        "0.5,-1\n0.25,1e-3",
        "\ufeffleft,right\r\n0.5, -1\r\n\r\n.25, 0.001\r\n,\r\n",
        "sep=;\nMy actions\nleft;right\n0,5;-1\n0,25;0,001\n",
        '# from a recording\n"0,5","−1",\n"0,25","0,001",\n',
        "côté\tright\n0.5\t-1\n0.25\t0.001\n".encode("utf-16"),
        "0,1\n0.5,-1.0\n0.25,0.001\n",
        ",0,1\n0,0.5,-1.0\n1,0.25,0.001\n",
        ";0;1\n7;0,5;-1,0\n3;0,25;0,001\n",
        '"","left","right"\n"1",0.5,-1\n"2",0.25,0.001\n',
        "left; fast,right\n0.5,-1\n0.25,0.001\n",
        "0,5 -1\n0,25 0,001\n",
        "```csv\n\uff10\uff0e\uff15,-1\n0.25,0.001\n```\n",
        "5.0e-01 -1.0e+00\n2.5e-01  1.0e-03\n",
    ],
)
def test_tables_as_people_save_them(content):
    assert table(content)[1].tolist() == EXPECTED


def test_columns_by_name_or_number_and_in_any_order():
    content = "time,b,note,a\n10,-1,x,0.5\n20,0.001,y,0.25"
    assert table(content, ["a", "1"])[1].tolist() == EXPECTED


@pytest.mark.parametrize("header", ["", "steer\n"])
@pytest.mark.parametrize("columns", [[], ["0"]])
@pytest.mark.parametrize("last", ["1", "1,0"])
def test_one_column_with_decimal_commas(header, columns, last):
    values = table(f"{header}0,5\n-0,25\n{last}\n", columns, vector_spec(1, 1))[1]
    assert values.tolist() == [[0.5], [-0.25], [1]]


@pytest.mark.parametrize(
    ("columns", "spec", "expected"),
    [
        ([], vector_spec(1, 2), [[1, 0], [-1, 1]]),
        ([], vector_spec(1, 1, (2,)), [[1, 0], [-1, 1]]),
        (["0"], vector_spec(1, 1), [[1], [-1]]),
        (["1"], vector_spec(1, 1), [[0], [1]]),
    ],
)
def test_two_columns_of_whole_numbers_are_not_decimals(columns, spec, expected):
    assert table("1,0\n-1,1\n", columns, spec)[1].tolist() == expected


@pytest.mark.parametrize("index", ["", "step"])
@pytest.mark.parametrize("columns", [["0", "1"], ["1", "2"]])
def test_the_columns_of_pandas_by_name_or_by_number(index, columns):
    assert table(f"{index},0,1\n0,0.5,-1.0\n1,0.25,0.001\n", columns)[1].tolist() == EXPECTED


def test_an_index_is_no_action():
    actions, values = table(",a,b\n0,0.5,-1\n", ["b"])
    assert (actions, values.tolist()) == ([1], [[-1]])
    with pytest.raises(InputError, match="behaviour has 2 actions"):
        table(",a\n0,0.5\n1,0.25\n")


@pytest.mark.slow
def test_any_table_reads_back_whatever_its_notes_hold():
    generator = random.Random(0)
    for _ in range(200):
        delimiter, mark = generator.choice([",.", ",,", ";.", ";,", "\t.", "\t,", "|."])
        actions = [[generator.randint(-100, 100) / 100 for _ in "ab"] for _ in range(3)]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=delimiter)
        writer.writerow(["a", "note", "b"])
        for a, b in actions:
            note = "".join(generator.choices('xy ;,|\t"\n', k=generator.randrange(6)))
            writer.writerow([f"{a:g}".replace(".", mark), note, f"{b:g}".replace(".", mark)])
        assert table(text.getvalue(), ["a", "b"])[1].tolist() == actions, text.getvalue()


def test_fewer_columns_than_actions_keep_their_places():
    actions, values = table("0.1,0.2,0.3", ["2"], vector_spec(1, 3))
    assert (actions, values.tolist()) == ([2], [[0.3]])


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("a,b\n0,0\n0,2", [], r"row 3, column 1 .* holds 2\..*from -1 to 1"),
        ("0,0\n0,oops\n0,0", [], "row 2, column 1 .* holds no number"),
        ("0,0\n0,0\n0", [], "row 3, column 1 .* holds no number"),
        ("a,b\n#DIV/0!,0\n0,0", [], "row 2, column 0 .* holds no number"),
        ("a,b\n0,\n0,", ["a", "b"], "row 2, column 1 .* holds no number"),
        ("a,b\nNaN,#N/A\n0,0", [], "row 2, column 0 .* holds no number"),
        ("0,0,0", [], "3 of its 3 columns.* 2 actions.*table_columns"),
        ("a,b\n0,0", ["a", "c"], "no column 'c'.*a, b"),
        ("a,b", [], "holds no actions"),
        ("", [], "holds no actions"),
    ],
)
def test_bad_tables_name_the_place(content, columns, message):
    with pytest.raises(InputError, match=message):
        table(content, columns)


def test_npy_files_hold_numbers_and_never_objects():
    np.save("good.npy", EXPECTED)
    assert read_action_table("good.npy").cells.tolist() == EXPECTED
    np.save("bad.npy", np.array([{}], object), allow_pickle=True)
    with pytest.raises(InputError, match="not a table of numbers"):
        read_action_table("bad.npy")


def test_discrete_columns_give_way_to_masks():
    np.save("table.npy", [[0.5, 1]])
    warmup = Warmup(vector_spec(1, 1, (2,)), WarmupSettings(table="table.npy"), seed=0)
    actions = warmup.act(np.array([[False, False], [False, True]]), np.zeros((2, 1)), np.arange(2))
    assert (actions.continuous.tolist(), actions.discrete.tolist()) == ([[0.5]] * 2, [[1], [0]])


def test_warm_up_plays_whole_rows_of_the_table(train_fake, run):
    np.save("table.npy", [[0.5, -1], [0.25, 0]])
    train_fake(overrides={"algorithm.warmup.table": "table.npy"})
    sent = [tuple(row) for line in player_notes(run)[1][:10] for row in line["actions"]]
    assert set(sent) == {(0.5, -1), (0.25, 0)}


def test_a_missing_table_is_a_warning_in_check_and_an_error_in_train(caplog, run):
    overrides = {"algorithm.warmup.table": "missing.csv"}
    unity_rl.check("sac", overrides=overrides)
    assert "missing.csv is missing" in caplog.text
    with pytest.raises(InputError, match=r"missing\.csv"):
        unity_rl.train("sac", env="standin:reacher", overrides=overrides)
    assert not run.exists()


def test_a_run_reads_each_table_and_recording_once():
    Path("a.csv").write_text("0\n1\n")
    for name in ("a.demo", "b.demo"):
        write_recording(name, [3])
    recordings, spec = Recordings(), vector_spec(1, 0, (3,))
    recordings.read_table("a.csv"), recordings.read("a.demo"), recordings.read("b.demo")
    for name in ("a.csv", "a.demo", "b.demo"):
        Path(name).unlink()
    for name, choices in [("a.csv", {0, 1}), ("a.demo", {0, 1, 2}), ("b.demo", {0, 1, 2})]:
        warmup = Warmup(spec, WarmupSettings(table=name), 0, recordings)
        actions = warmup.act(np.zeros((99, 3), bool), np.zeros((99, 0)), np.arange(99))
        assert set(actions.discrete.ravel()) == choices
