import numpy as np

WORD = 2**32
PROPOSALS = 16
# Of a share of the mass: the rounding of an exponent of up to 16, of its power, and of their sum.
ARITHMETIC = 2.0**-19


def philox(key, counter):
    """Philox4x32-10 of a 64-bit key and four arrays of 32-bit words."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    high, low = divmod(key, WORD)
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second // WORD ^ b ^ low, second % WORD, first // WORD ^ d ^ high, first % WORD
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return np.stack([a, b, c, d], axis=-1)


def shares(seed, offset, stream):
    """Three for each proposal, and one for the draw among the tokens that stay."""
    high, low = divmod(offset % WORD**2, WORD)
    words = philox(seed % WORD**2, (np.arange(PROPOSALS + 1), stream, low, high))
    return (words[:-1, :3] >> 8) / 2**24, (words[-1, 0] * WORD + words[-1, 1] >> 11) / 2**53


def places_at(masses, share, error=ARITHMETIC):
    """Where the sum of the masses passes a share of their total."""
    first, last = (masses.cumsum() / masses.sum()).searchsorted([share - error, share + error], "right")
    return [at for at in range(first, min(last + 1, len(masses))) if masses[at] > 0]


class Row:
    """One row under its filters. `order` has its candidates, and a prefix of `least` to `most` of them stays.

    The two differ where rounding may decide.
    """

    def __init__(self, values, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False, from_probs=False):
        values = np.fmax(np.asarray(values).astype(np.float64), 0 if from_probs else -np.inf)
        with np.errstate(divide="ignore"):
            logits = np.log(values) if from_probs else values
        self.order = np.argsort(-values, kind="stable")[: (logits > -np.inf).sum()]
        self.log_weights = (logits - logits.max()) / (temperature or 1)
        self.weights = np.exp(self.log_weights)
        self.top_k = 1 if temperature == 0 else top_k if 0 < top_k < len(values) else 0
        # fp32 weights, which a filter then rounds to units of at most 2^-30 of their sum.
        self.error = ARITHMETIC + len(values) * 2.0**-31

        ranked = self.weights[self.order][: self.top_k or None]
        ahead = (ranked.cumsum() - ranked) / (self.weights if joint else ranked).sum()

        def count(sign):
            stays = ((top_p == 1) | (ahead < top_p + sign * self.error)) & (
                ranked >= min_p * (1 - sign * ARITHMETIC)
            )
            return max(1, stays.sum())

        self.least, self.most = count(-1), count(1)

    def probabilities(self, count=None):
        kept, probs = self.order[: count or self.most], np.zeros_like(self.weights)
        probs[kept] = self.weights[kept] / self.weights[kept].sum()
        return probs

    def log_probability(self, token):
        return self.log_weights[token] - np.log(self.weights.sum())

    def possible_tokens(self, proposal_shares, last_share):
        """What `sample` may draw: one token, unless rounding decides."""
        possible, places = [], np.full(len(self.weights), len(self.weights))
        places[self.order] = np.arange(len(self.order))
        for each in [] if self.top_k else proposal_shares:
            proposed = np.array(self._proposals(*each))
            possible += proposed[places[proposed] < self.most].tolist()
            if (places[proposed] < self.least).all():
                return possible
        first, last = (
            places_at(self.weights[self.order[:count]], last_share, self.error)
            for count in (self.least, self.most)
        )
        return possible + self.order[first[0] : last[-1] + 1].tolist()

    def _proposals(self, slice_share, block_share, token_share):
        """A slice is 1,024 tokens, and each of its 32 blocks has 4 of every 128."""
        weights = np.pad(self.weights, (0, -len(self.weights) % 1024))
        tokens = np.arange(len(weights)).reshape(-1, 8, 32, 4).swapaxes(1, 2).reshape(-1, 32, 32)
        tokens = tokens[np.argsort(np.arange(len(tokens)) % 32, kind="stable")]
        return [
            block[at]
            for blocks in tokens[places_at(weights[tokens].sum((1, 2)), slice_share)]
            for block in blocks[places_at(weights[blocks].sum(1), block_share)]
            for at in places_at(weights[block], token_share)
        ]
