"""Top-k, top-p and min-p, over [positions, vocabulary]."""

from torch import Tensor


def keep_likeliest(probabilities: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Zero what top-k, then top-p, then min-p leave out. Each comes down to a floor on the probability."""
    vocabulary = probabilities.shape[1]
    if 0 < top_k < vocabulary:
        probabilities *= probabilities >= probabilities.topk(top_k).values[:, -1:]
    if top_p < 1:
        # Looking further only where needed means reading values, which a GPU would have to wait for.
        probabilities *= probabilities >= _nucleus_floor(
            probabilities, top_p, 256 if probabilities.is_cpu else vocabulary
        )
    if min_p > 0:
        probabilities *= probabilities >= min_p * probabilities.amax(dim=-1, keepdim=True)
    return probabilities


def _nucleus_floor(probabilities: Tensor, top_p: float, candidates: int) -> Tensor:
    """Sorting a whole vocabulary is slow and seldom needed, so look further only in the rows that need it."""
    likeliest = probabilities.topk(min(candidates, probabilities.shape[1])).values
    short = likeliest.cumsum(dim=-1) < top_p * probabilities.sum(dim=-1, keepdim=True)
    floor = likeliest.gather(1, short[:, :-1].sum(dim=-1, keepdim=True))
    if candidates < probabilities.shape[1] and (unreached := short[:, -1]).any():
        floor[unreached] = _nucleus_floor(probabilities[unreached], top_p, candidates * 32)
    return floor
