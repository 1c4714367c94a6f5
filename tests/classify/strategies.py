"""These Hypothesis strategies are shared by the classifier's tests."""

from datetime import UTC, datetime

from hypothesis import strategies as st

_FRAGMENTS = (
    "0 1 -1 31 59 99 2030 9999 1e9 99999999999999 . , : - + T Z GMT Mon Mar ms s m h d and -0000 +9999 ٣ ſ".split()
)
# This strategy generates valid and invalid values of a retry delay header.
DELAY_TEXTS = st.one_of(
    st.text(),
    st.lists(st.sampled_from([*_FRAGMENTS, " ", " "]), max_size=16).map("".join),
    st.floats().map(str),
    st.integers().map(str),
    st.datetimes(timezones=st.none() | st.just(UTC)).map(datetime.isoformat),
    st.from_regex(r"Mon, \d{1,3} Mar \d{1,22} \d\d:\d\d(:\d{1,22})? (GMT|[+-]\d{1,22})", fullmatch=True),
)
