"""What each release stored still opens. Each archive is a seeded run of the small study."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import all_records, entries

from fedassay import RefusedError, Result, load_model, release, release_explanation, revalue
from fedassay.federation.verification import verify


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("format-*.tar.xz")), ids=lambda x: x.name
)
def test_a_released_run_verifies_and_is_valued_again_at_no_cost(
    archive, study, tmp_path, no_engine
):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, filter="data")
    run = tmp_path / "run"
    assert any("follow from signed releases" in finding for finding in verify(run))
    assert len(load_model(run).predict(study.validator.path)) == 400
    again = revalue(study, run, tmp_path / "again")
    assert again.summary["validator"]["epsilon"] == 0
    assert np.allclose(all_records(again).value, all_records(Result(run)).value, atol=1e-8)


@pytest.mark.filterwarnings("ignore::fedassay.StudyWarning")
def test_a_released_settlement_verifies_and_publications_repeat_at_no_cost(tmp_path):
    with tarfile.open(Path(__file__).with_name("market-and-releases-1.tar.xz")) as stored:
        stored.extractall(tmp_path, filter="data")
    site, why = tmp_path / "run/sites/big", tmp_path / "why"
    assert any("payouts of a pot of 1000.00" in finding for finding in verify(tmp_path / "run"))
    for folder, again in (
        (site, lambda: release(site, "top", epsilon=2, by=["ward"], anyway=True)),
        (why, lambda: release_explanation(why, "top-value", epsilon=2)),
    ):
        (path,), charges = folder.glob("published/*.csv"), entries(folder, "charge")
        before = pd.read_csv(path)
        pd.testing.assert_frame_equal(again(), before, check_dtype=False)
        assert entries(folder, "charge") == charges
    with pytest.raises(RefusedError, match="past the budget"):
        release_explanation(why, "top", epsilon=2, anyway=True)
