from functools import lru_cache

import naive
import pytest


@pytest.fixture(scope="module")
def _unchanging_models():
    """Let the naive loop run each sequence only once, for tests that never change a model."""
    remembered = lru_cache(maxsize=64)(naive.logprobs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(naive, "logprobs", lambda lm, tokens: remembered(lm, tuple(tokens)))
        yield
