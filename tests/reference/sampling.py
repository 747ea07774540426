import numpy as np

WORD = 2**32


def philox(key, counter):
    """Philox4x32-10 of a 64-bit key and four arrays of 32-bit words."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    high, low = divmod(key, WORD)
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second // WORD ^ b ^ low, second % WORD, first // WORD ^ d ^ high, first % WORD
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return np.stack([a, b, c, d], axis=-1)


def scores(logits, seed, offset=0, temperature=1.0):
    """`sample` takes the argmax of each row of these. `logits` is [rows, vocabulary]."""
    rows, vocabulary = logits.shape
    seeds, offsets = (np.broadcast_to(value, rows).tolist() for value in (seed, offset))
    noise = np.empty(logits.shape)
    for row in range(rows):
        high, low = divmod(offsets[row] % WORD**2, WORD)
        stream = row if np.size(seed) == 1 else 0
        bits = philox(seeds[row] % WORD**2, (np.arange(-(-vocabulary // 4)), stream, low, high))
        noise[row] = -np.log(-np.log1p(-(bits.ravel()[:vocabulary] + 0.5) / WORD))
    scaled_noise = np.asarray(temperature).astype(np.float64).reshape(-1, 1) * noise
    return np.fmax(logits.astype(np.float64), -np.inf) + scaled_noise
