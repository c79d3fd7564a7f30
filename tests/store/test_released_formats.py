"""Files that a released version wrote must open whole in every later one. Never regenerate these."""

import gzip
from pathlib import Path

import msgspec

from mmatune.launch import parse_launch
from mmatune.records import Results
from mmatune.store import Store

VERSION_1 = Path(__file__).with_name("version_1")


def test_version_1(tmp_path):
    (result,) = msgspec.json.decode((VERSION_1 / "best.json").read_bytes(), type=Results).results
    launch = parse_launch((VERSION_1 / "launch.json").read_bytes())
    assert (result.problem.shape, result.config.tile, result.measured) == ("16x16x32", (64, 8, 16), False)

    (tmp_path / "trials.db").write_bytes(gzip.decompress((VERSION_1 / "trials.db.gz").read_bytes()))
    with Store(tmp_path / "trials.db", create=True) as store:
        (search,) = store.searches()
        assert search.result == result
        assert [trial.config for trial in store.trials(search.id)] == [result.config]
        (kernel,) = store.kernels(search.id)
    assert (kernel.launch, kernel.cubin[:4], launch.entry in kernel.ptx) == (launch, b"\x7fELF", True)
