from unittest.mock import Mock

import pytest

from ckptfast.storage.base import READ_ATTEMPTS, ReplacedError, retry_if_replaced


def test_a_read_is_repeated_until_nothing_replaces_it():
    read = Mock(side_effect=[ReplacedError("replaced"), KeyError(), "value"])
    assert retry_if_replaced(read, also=(KeyError,)) == "value"


@pytest.mark.parametrize(("error", "calls"), [(ReplacedError("x"), READ_ATTEMPTS), (KeyError(), 1)])
def test_the_last_error_is_raised(error, calls):
    read = Mock(side_effect=error)
    with pytest.raises(type(error)):
        retry_if_replaced(read)
    assert read.call_count == calls
