import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
from commands import invoke
from flwr.app import Message
from support import changed, small_study

from fedassay.federation.in_process import DirectGrid, run_in_process
from fedassay.federation.trajectory_files import TrajectoryFolder


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    root = tmp_path_factory.mktemp("honest")
    return run_in_process(small_study(root / "input"), root / "run").out


def sql(statement, party="sites/big"):
    def edit(run):
        with closing(sqlite3.connect(run / party / "ledger.sqlite")) as database, database:
            assert database.execute(statement).rowcount

    return edit


def in_json(name, edit):
    def rewrite(run):
        edit(content := json.loads((run / "coordinator" / name).read_text()))
        (run / "coordinator" / name).write_text(json.dumps(content))

    return rewrite


def rewritten_round(change):
    """Change the last round, and mend the manifest's hash as a careful forger would."""

    def edit(run):
        folder = TrajectoryFolder(run / "coordinator" / "trajectory")
        stored = folder.load()
        in_json("trajectory/manifest.json", lambda manifest: manifest["sha256"].pop())(run)
        folder.add(*change(stored.trajectory), stored.signatures[-1])

    return edit


def doubled(trajectory):
    updates = 2 * trajectory.updates[-1:]
    replayed = trajectory.replay(trajectory.checkpoints[-2], updates, trajectory.weights)
    return replayed.checkpoints[-1], updates[0]


def hidden_model(run):
    """The true weights under a name that no loader reads, and a manifest that points to it."""
    tensors = safetensors.numpy.load_file(path := run / "coordinator" / "model.safetensors")
    true = np.concatenate([tensors["0.weight"], tensors["0.bias"]], axis=None)
    safetensors.numpy.save_file({name: -x for name, x in tensors.items()} | {"z": true}, path)
    in_json("trajectory/manifest.json", lambda x: x.update(parameters={"z": [len(true)]}))(run)


def other_model(run):
    tensors = safetensors.numpy.load_file(path := run / "coordinator" / "model.safetensors")
    safetensors.numpy.save_file({name: np.zeros_like(x) for name, x in tensors.items()}, path)


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (
            sql("UPDATE entries SET content = replace(content, '3.9', '0.9') WHERE position = 1"),
            "edited",
        ),
        (sql("UPDATE entries SET answer = x'00' WHERE name = 'direction'", "validator"), "edited"),
        (sql("DELETE FROM entries WHERE position = 4"), "edited"),
        (sql("DELETE FROM entries WHERE position > 7"), "cut short"),
        (lambda run: (run / "validator" / "ledger.sqlite").unlink(), "missing"),
        (lambda run: shutil.copy(run / "sites/big/ledger.sqlite", run / "sites/little"), "lacks"),
        (rewritten_round(lambda x: (x.checkpoints[-1] + 1, x.updates[-1])), "Checkpoint 4"),
        (rewritten_round(doubled), "signature of site big"),
        (in_json("summary.json", lambda x: x["sites"]["big"].update(value=9.0)), "summary.json"),
        (in_json("summary.json", lambda x: x["validator"].update(epsilon=0.1)), "summary.json"),
        (in_json("summary.json", lambda x: x.pop("sites")), "summary.json"),
        (
            in_json("study.json", lambda x: x["study"]["training"].update(epsilon=1.0)),
            "another study",
        ),
        (
            in_json(
                "receipts.json",
                lambda x: x["signed"]["validator judge"]["validate"]["reply"].update(sd=0),
            ),
            "signature of validator judge",
        ),
        (in_json("receipts.json", lambda x: x["signed"]["site big"].pop("head")), "head"),
        (lambda run: (run / "coordinator" / "sites.csv").write_text("site,value\n"), "sites.csv"),
        (other_model, "last checkpoint"),
        (hidden_model, "last checkpoint"),
        (lambda run: (run / "coordinator" / "summary.json").unlink(), "no summary.json"),
    ],
)
def test_an_edit_fails_verification(honest, tmp_path, edit, finding):
    edit(run := shutil.copytree(honest, tmp_path / "run"))
    done = invoke("verify", run)
    assert (done.exit_code, finding in done.stderr) == (1, True), done.stderr
    assert "Verified" not in done.stdout


def test_each_party_can_verify_with_what_it_holds(honest, tmp_path):
    results = shutil.copytree(honest / "coordinator", tmp_path / "results")
    ledger = shutil.copy(honest / "sites" / "big" / "ledger.sqlite", tmp_path)
    assert b"PATIENT" not in (tmp_path / "ledger.sqlite").read_bytes()
    assert "ledger of site big" in invoke("verify", results, "--ledger", ledger).stdout
    assert [invoke("verify", x).exit_code for x in (honest, ledger, tmp_path / "no")] == [0, 0, 2]
    sql("UPDATE entries SET time = ''", party="")(tmp_path)
    assert [invoke(command, ledger).exit_code for command in ("verify", "budget")] == [1, 1]


def test_an_epsilon_signed_before_the_releases_fails(study, tmp_path):
    early = {}

    class Stale(DirectGrid):
        def deliver(self, message):
            node, kind = message.metadata.dst_node_id, message.metadata.message_type
            if kind == "query.join":
                early[node] = super().deliver(Message(message.content, node, "query.spent")).content
            return (
                Message(early[node], reply_to=message)
                if kind == "query.spent"
                else super().deliver(message)
            )

    result = run_in_process(study, tmp_path / "run", grid=Stale)
    assert result.summary["validator"]["epsilon"] == 0
    assert "leaves out releases" in invoke("verify", result.out).stderr


def test_a_ledger_vouches_only_for_a_study_that_it_knows(honest, study, tmp_path):
    other = run_in_process(changed(study, training={"rounds": 2}), tmp_path / "run").out
    done = invoke("verify", other, "--ledger", honest / "validator" / "ledger.sqlite")
    assert (done.exit_code, "knows nothing" in done.stderr) == (1, True)
