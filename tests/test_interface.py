"""The public interface is what docs/interface.md lists."""

import re

import interface


def test_the_code_has_exactly_the_listed_names_and_signatures():
    listed = interface.PAGE.read_text().partition(interface.MARK)[2]
    assert interface.listing().splitlines() == listed.splitlines(), (
        "Nothing that is listed may go or change. For an addition: scripts/interface.py --write"
    )


def test_shipped_notebooks_use_no_internal_module():
    allowed = r"robowb(\.reporting|\.methods\.\w+(\.(plots|tables|behaviour))?)?"
    assert [name for name in interface.public_names() if not re.fullmatch(allowed, name)] == []
