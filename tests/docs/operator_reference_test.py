from operator_reference import COMMAND, PAGE, current


def test_the_page_is_current():
    is_current = PAGE.read_text() == current()
    assert is_current, f"{PAGE} is out of date; run `{COMMAND}`"
