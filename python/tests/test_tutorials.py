"""Every command that the pages type on a laptop. Those for Voyager run in containers/tests."""

import manual
import pytest
from support import HPURUN

# That one downloads packages and a model, so it is among the frameworks' tests.
PAGES = [page for page in manual.pages_typed_at("laptop") if page != manual.LORA]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_reader_gets_what_the_page_shows(page, tmp_path):
    manual.follow_on_a_laptop(page, tmp_path, HPURUN)


def test_only_numbers_and_gaps_are_left_open():
    output = "pass  cards   2 x Gaudi\nloss 1.5e-3 in /tmp/a\n"
    assert manual.first_missing(["pass cards 8 x Gaudi", "...", "loss 0.25 in ..."], output) is None
    assert manual.first_missing(["took 35.5 s, 31s and 1.13 GiB"], "took 1m 05s, 2m3s and 980 MiB") is None
    assert manual.first_missing(["FAIL cards 2 x Gaudi"], output) == "FAIL cards 2 x Gaudi"
    assert manual.first_missing(["pass cards"], output) == "pass cards"
    assert manual.first_missing(["loss ...", "pass ..."], output) == "pass ..."
