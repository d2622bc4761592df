import pytest

from gpufence import quantities
from gpufence.quantities import QuantityError


@pytest.mark.parametrize(("text", "mib"), [("2G", 1907), ("1.5Gi", 1536), ("2048Mi", 2048), ("2147483648", 2048)])
def test_memory_is_whole_mib_rounded_down(text, mib):
    assert quantities.parse_memory_mib(text) == mib


@pytest.mark.parametrize(
    ("text", "spelling"),
    [("2GB", "2Gi"), ("2 Gi", "2Gi"), ("2gi", "2Gi"), ("2048", "2048Mi"), ("1,5Gi", "1.5Gi"), ("512m", "512Mi")],
)
def test_a_near_miss_is_told_its_right_spelling(text, spelling):
    with pytest.raises(QuantityError, match=f"write {spelling}$"):
        quantities.parse_memory_mib(text)


@pytest.mark.parametrize("text", ["NaN", "Infinity", "1_0Gi", "-1Gi", "", "25%", "\uff12Gi", "9" * 400 + "Gi", "2Gi\n"])
def test_other_text_is_no_memory_amount(text):
    with pytest.raises(QuantityError):
        quantities.parse_memory_mib(text)


@pytest.mark.parametrize(("text", "count"), [("0", 0), ("1k", 1000), ("1Ki", 1024), ("1e0", 1), ("2000m", 2)])
def test_counts_follow_the_kubernetes_grammar(text, count):
    assert quantities.parse_count(text) == count


@pytest.mark.parametrize("text", ["500m", "-1", "$GPU_PER_NODE", "1e999"])
def test_a_count_is_a_whole_number(text):
    with pytest.raises(QuantityError, match="whole number"):
        quantities.parse_count(text)


def test_a_percent_sign_is_told_to_go():
    with pytest.raises(QuantityError, match=r'write "25"$'):
        quantities.parse_percentage("25%")


@pytest.mark.parametrize(("text", "mib"), [("0=2G", 2048), ("0=512MB,1=3GB", 3072), ("GPU-ab-12=600M", 600)])
def test_an_mps_limit_reads_as_its_largest_entry(text, mib):
    assert quantities.parse_mps_memory_mib(text) == mib
