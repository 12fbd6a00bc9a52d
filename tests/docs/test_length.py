"""The manual stays short enough to finish."""

from tests.docs.pages import PAGES, read

MOST_WORDS = 18_000  # As `wc -w` counts them.


def test_the_manual_is_within_its_cap():
    words = sum(len(read(page).split()) for page in PAGES)
    assert words <= MOST_WORDS, "cut what is said twice, or move a detail into the docstring of its module"
