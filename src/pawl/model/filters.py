"""Top-k, top-p and min-p, over [positions, vocabulary]."""

from torch import Tensor


def keep_likeliest(probabilities: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Zero what top-k, then top-p, then min-p leave out. Each comes down to a floor on the probability."""
    vocabulary = probabilities.shape[1]
    likeliest = probabilities.topk(top_k).values if 0 < top_k < vocabulary else None
    if likeliest is not None:
        probabilities *= probabilities >= likeliest[:, -1:]
    if top_p < 1:
        probabilities *= probabilities >= _nucleus_floor(probabilities, top_p, likeliest)
    if min_p > 0:
        probabilities *= probabilities >= min_p * probabilities.amax(dim=-1, keepdim=True)
    return probabilities


def _nucleus_floor(probabilities: Tensor, top_p: float, likeliest: Tensor | None, candidates: int = 256) -> Tensor:
    """Sorting a whole vocabulary is slow and seldom needed, so a CPU looks further only in the rows that need it.

    A GPU would have to wait to learn which those are. It sorts them all, unless top-k has left only the `likeliest`.
    """
    is_whole = likeliest is not None or not probabilities.is_cpu or candidates >= probabilities.shape[1]
    if likeliest is None:
        likeliest = probabilities.topk(probabilities.shape[1] if is_whole else candidates).values
    short = likeliest.cumsum(dim=-1) < top_p * probabilities.sum(dim=-1, keepdim=True)
    floor = likeliest.gather(1, short[:, :-1].sum(dim=-1, keepdim=True))
    if not is_whole and (unreached := short[:, -1]).any():
        floor[unreached] = _nucleus_floor(probabilities[unreached], top_p, None, candidates * 32)
    return floor
