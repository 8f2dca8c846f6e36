"""Where the pickles of the first release look for ``RestoreReport``."""

from ckptfast.records import RestoreReport

__all__ = ["RestoreReport"]
