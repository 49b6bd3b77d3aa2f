"""Frequencies against exact probabilities."""

from collections import Counter

import numpy as np
from scipy.special import chdtrc

# Draws are seeded, so this is the chance that a change of random stream fails a correct sampler.
SIGNIFICANCE = 1e-6


def assert_shares(drawn, shares):
    """Assert by chi-square that the outcomes in `drawn` follow `shares`, a dict of outcome to mass.

    An outcome with no mass must never come up, and one that is due 20 times must come up.
    """
    counts = Counter(drawn.tolist() if isinstance(drawn, np.ndarray) else drawn)
    shares = {outcome: share for outcome, share in shares.items() if share > 0}
    assert counts, "nothing was drawn"
    assert not counts.keys() - shares.keys(), f"drawn, but impossible: {counts.keys() - shares.keys()}"
    seen = np.array([counts[outcome] for outcome in shares], float)
    due = np.array(list(shares.values()), float)
    due *= seen.sum() / due.sum()
    report = f"seen {seen}, due {due.round(1)}"
    assert seen[due >= 20].all(), report

    # The statistic follows its law only where counts are not tiny, so the rarest outcomes are pooled.
    order = np.argsort(due)
    seen, due = seen[order], due[order]
    rare = max((due < 10).sum(), np.searchsorted(due.cumsum(), 10) + 1)
    seen, due = (np.append(x[:rare].sum(), x[rare:]) for x in (seen, due))
    if len(due) > 1:
        assert chdtrc(len(due) - 1, ((seen - due) ** 2 / due).sum()) > SIGNIFICANCE, report


def assert_drawn_evenly(drawn, outcomes):
    """Assert that `drawn` holds just `outcomes`, equally often. One listed twice has two shares."""
    assert_shares(drawn, Counter(outcomes))
