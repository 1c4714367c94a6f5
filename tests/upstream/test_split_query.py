"""`split_query` examines each parameter once."""

from proxy.upstream.headers import split_query


def test_comparison_count_is_linear_in_parameter_count():
    compared_parameters = []

    class CountingText(str):
        """This string records each comparison with it or with one of its parts, such as those of a list scan."""

        __slots__ = ()
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared_parameters.append(other)
            return super().__eq__(other)

        def split(self, separator):
            return [CountingText(part) for part in super().split(separator)]

    secret_parameters, other_parameters = split_query(CountingText("&".join(["sig=1", "page=2"] * 500)))
    assert secret_parameters == "&".join(["sig=1"] * 500)
    assert other_parameters == "&".join(["page=2"] * 500)
    assert len(compared_parameters) <= 1000
