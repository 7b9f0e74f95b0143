import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradckpt import GradckptError
from gradckpt.units import Budget, format_bytes, parse_budget, parse_bytes, parse_slowdown


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2GiB", 2 * 2**30),
        ("2 GB", 2 * 10**9),
        ("2g", 2 * 2**30),
        ("1.5gb", 15 * 10**8),
        (" 512\N{NO-BREAK SPACE}MiB ", 512 * 2**20),
        (".5Gi", 2**29),
        ("4.35 MB", 4_350_000),
        ("100B", 100),
        ("2147483648", 2**31),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (4096, 4096),
    ],
)
def test_sizes(typed, size):
    assert parse_bytes(typed) == size
    assert parse_budget(typed) == Budget(bytes=size)


def test_shares_min_and_zero():
    assert parse_budget("25%") == parse_budget("25 %") == Budget(share=0.25)
    assert parse_budget("min") == parse_budget(" MIN") == Budget(None, None)
    assert parse_bytes("0") == parse_bytes(0) == 0


@pytest.mark.parametrize(
    ("parse", "typed", "spellings"),
    [
        (parse_budget, "0.5", "0.5GiB or 50%"),
        (parse_budget, 0.5, "0.5GiB or 50%"),
        (parse_budget, "8", "8GiB or 8MiB or 8%"),
        (parse_budget, "8000", "8000MiB or 8000B"),
        (parse_bytes, "24", "24GiB or 24MiB"),
        (parse_slowdown, "0.1", "0.1% or 10%"),
        (parse_slowdown, "10", "10% or 10x"),
        (parse_slowdown, 1.2, "1.2% or 1.2x"),
    ],
)
def test_a_bare_number_gets_spellings_that_work(parse, typed, spellings):
    with pytest.raises(GradckptError, match="ambiguous") as refusal:
        parse(typed)
    assert refusal.value.hint == f"write {spellings}"
    for spelling in spellings.split(" or "):
        parse(spelling)


@pytest.mark.parametrize("typed", ["", "lots", "1,5GB", "2 parsecs", "-1GiB", "0%", 0, -5, True, None, float("nan")])
def test_a_bad_budget_is_quoted(typed):
    with pytest.raises(GradckptError) as refusal:
        parse_budget(typed)
    assert repr(typed) in refusal.value.cause


@pytest.mark.parametrize(
    ("parse", "typed"),
    [(parse_bytes, "25%"), (parse_bytes, "-1MB"), (parse_slowdown, "-100%"), (parse_slowdown, "2GiB")],
)
def test_a_value_of_the_wrong_kind_is_refused(parse, typed):
    with pytest.raises(GradckptError, match=typed):
        parse(typed)


@pytest.mark.parametrize(
    ("typed", "fraction"), [("10%", 0.1), ("10 %", 0.1), (0.1, 0.1), ("1.1x", 0.1), ("0", 0), ("0%", 0), ("-5%", -0.05)]
)
def test_slowdowns(typed, fraction):
    assert parse_slowdown(typed) == fraction


def test_sizes_are_shown_to_three_digits():
    sizes = [0, 1023, 1024, 24.5 * 2**20, 784 * 2**20, 2.8 * 2**30]
    assert list(map(format_bytes, sizes)) == ["0 B", "1023 B", "1.00 KiB", "24.5 MiB", "784 MiB", "2.80 GiB"]


@given(st.integers(1, 2**48))
def test_printed_sizes_parse_back(size):
    assert size <= parse_bytes(format_bytes(size, round_up=True)) <= size * 1.01
    assert parse_budget(str(Budget(bytes=size))) == Budget(bytes=size)


@given(st.floats(1e-6, 2))
def test_printed_shares_parse_back(share):
    assert parse_budget(str(Budget(share=share))) == Budget(share=share)
