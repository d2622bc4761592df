"""Rates files as people type them."""

import pytest

from gpufence.errors import InputError
from gpufence_cli.report.rates import read_rates

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "rates").write_text(text, encoding)
        return read_rates(tmp_path / "rates")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "H100: 4.10\nkWh: 0.25",
        "NVIDIA-H100-80GB-HBM3: $4.10\r\nKWH: $.25\r\ncurrency: usd",
        "h100 : 4,10 €\nper kWh: 0,25 EUR",
        '{"nvidia h100": "4.10/h", "kwh": 0.25}',
        "---\nH100: 04.1 per hour  # on demand\n---\nkWh: 0.25/kWh",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_spelling_reads_like_the_clean_one(read, text, encoding):
    rates = read(text, encoding)
    assert (rates.rate_of(H100).price, rates.per_kwh) == (4.1, 0.25)


def test_a_rate_matches_whole_words_and_the_most_exact_one_counts(read):
    rates = read("A100: 010\nA100 80GB: 3\nL4: 1\n4090: 2")
    models = ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090", "NVIDIA L40S", "NVIDIA A10")
    assert [(rate := rates.rate_of(each)) and rate.price for each in models] == [10, 3, 2, None, None]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model,rate\nH100,4.10", "with a colon and a space"),
        ("H100:4.10", "with a colon and a space"),
        ("models:\n  H100: 4", 'rates:1: "models": write one model'),
        ("L4: 1\nH100:", 'rates:2: "" is not a price'),
        ("H100: -4", "is not a price"),
        ("H100: 1:30", "is not a price"),
        ("H100: .nan", "is not a price"),
        ("H100: 1,250", "as 1250 or as 1.250"),
        ("H100: 2900/month", "per hour"),
        ("H100: $4\nL4: 1 EUR", "use one currency"),
        ("H100: 4\nh100: 5", "has another price"),
        ("H100: 4\n80GB: 5", "Give that model a line of its own"),
        ("H100: 4\nkWh (cents): 25", "write the price of energy as kWh: 0.25"),
        ("H100: 4\nelectricity: 0.25", "write the price of energy as kWh: 0.25"),
        ("H100: 4\nkW/h: 0.25", "write the price of energy as kWh: 0.25"),
        ("H100 (per month): 2900", "per hour"),
        ("# nothing\n", "no price for any model"),
    ],
)
def test_what_is_ambiguous_gets_a_message_with_its_cause(read, text, words):
    with pytest.raises(InputError) as failure:
        read(text).rate_of(H100)
    assert words in str(failure.value)
