"""What the doctor says of the address in TORCHFT_LIGHTHOUSE. tests/system/test_old_lighthouse.py has an old one."""

import contextlib

from titan_elastic.cli import main
from titan_elastic.runtime.lighthouse import Lighthouse
from titan_elastic.runtime.lighthouse_check import check_lighthouse


def test_the_pinned_lighthouse_is_recognised():
    with contextlib.closing(Lighthouse("127.0.0.1:0", 5000)) as lighthouse:
        assert check_lighthouse(lighthouse.address, 60) == "serves"


def test_another_server_is_not_taken_for_a_lighthouse(collector, monkeypatch, capsys):
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", collector("grpc").url)
    assert main(["doctor"]) == 1
    assert "does not answer as a lighthouse" in capsys.readouterr().out
